"""Chooses between the two distributions of TensorFlow, since a requirement cannot say "either".

`tensorflow` and `tensorflow-cpu` install the same files, so asking for the one would overwrite the other.
"""

import sysconfig
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

_CORE = "crossgrad==0.1.0+install.core.from.clone"
_HAS_CPU_BUILD = "sys_platform == 'linux' and platform_machine == 'x86_64'"
_HAS_NONE = "sys_platform != 'linux' or platform_machine != 'x86_64'"


def _is_installed(distribution: str) -> bool:
    # pip hides the environment's packages from a build's imports, but builds with its interpreter.
    return any(Path(sysconfig.get_path("platlib")).glob(f"{distribution}-*.dist-info"))


class Dependencies(MetadataHookInterface):  # type: ignore[misc]
    def update(self, metadata: dict[str, Any]) -> None:
        if _is_installed("tensorflow"):
            builds = ["tensorflow>=2.21"]
        elif _is_installed("tensorflow_cpu") and sysconfig.get_platform() != "linux-x86_64":
            builds = ["tensorflow-cpu>=2.21"]
        else:
            builds = [f"tensorflow-cpu>=2.21; {_HAS_CPU_BUILD}", f"tensorflow>=2.21; {_HAS_NONE}"]
        metadata["dependencies"] = [_CORE, *builds, "keras>=3.15,<4", "h5py>=3.11"]
