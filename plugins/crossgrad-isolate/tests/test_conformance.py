import pytest

import crossgrad as cg
from crossgrad.testing import ArrayConformance, Conformance


class TestArrays(ArrayConformance):
    framework = "isolate"
    lacks = ("unconvertible_arrays",)
    skips = ("test_an_immutable_array_cannot_be_written_through_a_view",)


@pytest.mark.needs("torch")
class TestIsolatedTorch(Conformance):
    """Each model is a factory and its arguments, built in the worker with the options that `wrap` gets."""

    framework = "isolate"
    lacks = ("pickle", "submodule_modes", "own_losses", "constraints", *TestArrays.lacks)
    skips = (
        "test_a_0d_output_stays_0d",
        "test_a_changed_python_value_is_seen",
        "test_a_copy_of_a_function_has_params_of_its_own",
        "test_a_derivative_leaves_the_running_statistics_alone",
        "test_a_derivative_sees_the_mask_of_its_pass",
        "test_a_functions_params_and_outputs_keep_their_nesting",
        "test_a_mapped_backward_pass_equals_a_loop",
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_a_mapped_pass_raises_if_its_examples_move_state_apart",
        "test_an_immutable_array_cannot_be_written_through_a_view",
        "test_an_integer_among_the_params_is_frozen",
        "test_an_interrupt_leaks_no_mode",
        "test_fixed_arrays_keep_their_values",
        "test_float64_weights_keep_their_digits",
        "test_forward_derivatives_are_right",
        "test_full_precision_is_a_context_that_ends",
        "test_keywords_and_constants_reach_a_function",
        "test_mixed_precision_leaks_no_mode",
        "test_no_call_leaks_a_mode",
        "test_only_a_training_pass_keeps_a_functions_new_state",
        "test_reusable_residuals_serve_twice",
        "test_second_derivatives_are_right_in_both_modes",
        "test_state_is_swapped_too",
        "test_swapped_variables_are_used_and_given_back",
        "test_the_callers_params_are_not_trained",
        "test_the_declaration_imports_no_framework",
        "test_the_demo_stage_has_the_widths_asked_for",
        "test_the_gradient_norm_is_wide_and_shows_overflow",
        "test_third_derivatives_are_right",
        "test_traced_shapes_are_forwards_and_leave_no_trace",
    )

    @pytest.fixture(autouse=True)
    def _worker(self, remote):
        self.remote = remote

    def wrap(self, native, optimizer=None, grad_scaler=None, **options):
        if not isinstance(native, tuple):
            return cg.wrap(native)
        factory, kwargs = native
        if callable(factory):
            factory, kwargs = "kit_function", {"function": factory.__name__, "params": kwargs}
        if optimizer:
            options["native_optimizer"] = "adamw" if optimizer == self.native_adam else "sgd"
        if grad_scaler:
            options["scale"] = grad_scaler.scale
        return self.remote(f"torch_guests:{factory}", **kwargs, **options)

    def dense(self, weight, bias):
        return "dense", {"weight": weight, "bias": bias}

    def dropout(self):
        return "dropout", {}

    def batch_norm(self, width):
        return "batch_norm", {"width": width}

    def embedding(self, table):
        return "embedding", {"table": table}

    def freeze(self, model):
        self.remote("torch_guests:freeze_last_dense")

    def freeze_bias(self, model):
        self.remote("torch_guests:freeze_last_bias")

    def lazy_dense(self, n_out):
        return "lazy_dense", {"n_out": n_out}
