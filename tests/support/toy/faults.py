"""Faults to plant in the toy plugin: the edit, the check that must catch it, and what that must say."""

from typing import NamedTuple


class Fault(NamedTuple):
    """One broken plugin.

    Attributes:
        name: What is wrong.
        old: Text that is once in the plugin.
        new: What takes its place.
        check: The check's name without `test_`, or a tuple of that and its arguments.
        advice: Part of the failure's message.
        given: An `(old, new)` edit that leaves the plugin right, and that the fault needs.
        device: The suite's device.
    """

    name: str
    old: str
    new: str
    check: str | tuple
    advice: str
    given: tuple = ()
    device: str = "cpu"


def before(line, code):
    """Return the edit that puts a statement before a line of the plugin."""
    indent = line[: len(line) - len(line.lstrip())]
    return line, f"{indent}{code}\n{line}"


def declaring(setting):
    return before("    mixed_precision=True,", f"{setting},")


# Lines of the plugin that several faults edit.
EXPORT = "    return [array.data for array in arrays]"
IMPORT = "    return [Tensor(array) for array in arrays]"
PARAMS = "params={name: variable.value for name, variable in owners.items()}"
STATE = "state={name: variable.value for name, variable in built.items() if not variable.is_weight}"
FROZEN = "frozen=[name for name, variable in owners.items() if not variable.trainable]"
SET = "        handle.named[name].value = value\n"
SWAP = "        handle.named[name].value = values[name]"
RUN = "    outputs, nesting = run(handle, inputs, structure, train, precision)"
RAN = "    if wanted is None:"
UNPACK = "    outputs, inputs, weights, loss = residuals"
SEEDED = "[(y, dy.conj()) for y, dy in zip(outputs, grads, strict=True) if dy is not None]"
FOUND = "Tensor(grad.data.conj())"
RETURN = "    return input_grads, {name: grad for name, grad in weight_grads.items() if grad is not None}"
APPLY = "            weight, new = rule.apply(variable.value.data, grad, old, step)"
STEPPED = "variable.value = Tensor(np.asarray(weight, variable.value.dtype))"
NORM = "np.abs(array.data).astype(float) ** 2"
COPY = "    module = deepcopy(handle.module, memo)"
SHAPES = "    outputs, nesting = run(handle, ones, structure, False, precision)"
DERIVE = "            return Outcome(*run(handle, inputs, structure, train, precision))"
RESIZE = "    n_in, n_out = weight.value.shape"
NEW_STATE = "        for name in new_state if self.training else ():"
READ_ONLY_VIEWS = "    return [np.broadcast_to(array.data, array.shape) for array in arrays]"
IN_MAIN_THREAD = "nn.threading.current_thread() is nn.threading.main_thread()"
REMEMBER_INPUTS = before(RAN, "if wanted: handle.last = inputs, structure, train, wanted, precision")

RIGHT = ("outputs_and_gradients_are_right_for_any_layout", "aligned")
ADAM = ("the_optimizer_follows_the_shared_rule", "adam")
STEPPERS = "steppers_share_slots_and_leave_the_gradients_alone"
HALF = ("mixed_precision_computes_low_and_returns_float32", "float16", 5e-3)
STATISTICS = "statistics_move_once_in_training_and_never_otherwise"
IDLE_WEIGHT = "a_weight_that_only_feeds_an_output_without_a_gradient_stays"
SHAPES_CHECK = "traced_shapes_are_forwards_and_leave_no_trace"
SWAP_CHECK = "swapped_variables_are_used_and_given_back"
RESIZE_CHECK = ("resizing_keeps_weights_and_optimizer_state", "output", 5)
NORM_CHECK = "the_gradient_norm_is_wide_and_shows_overflow"
TIED = "a_tied_weight_gets_one_update_from_the_summed_gradient"
FLOAT64 = "float64_weights_keep_their_digits"
INPUTS_ONLY = "a_backward_pass_for_the_inputs_alone_leaves_later_ones_whole"
REUSE = "reusable_residuals_serve_twice"
RESEED_CHECK = "reseeding_decides_the_masks_and_can_be_undone"

# fmt: off
ARRAYS = [
    Fault("ignores strides", IMPORT, "    return [Tensor(a.ravel('K').reshape(a.shape)) for a in arrays]",
          ("any_layout_converts", "transposed", None), "convert_inputs and convert_outputs must keep"),
    Fault("gives 0-d arrays an axis", EXPORT, "    return [np.atleast_1d(a.data) for a in arrays]",
          ("any_layout_converts", "0-d", None), "convert_outputs must keep the shape"),
    Fault("narrows float64", "Tensor(array) for",
          "Tensor(array.astype('f') if array.dtype == 'd' else array) for",
          ("a_dtype_is_kept_or_refused_by_name", "float64"), "convert_inputs and convert_outputs must keep"),
    Fault("does not name a missing dtype", "toy has no int8", "no such dtype",
          ("a_dtype_is_kept_or_refused_by_name", "int8"), "convert_inputs must name the missing dtype"),
    Fault("raises its own error for a dtype", 'cg.ConversionError("toy has', 'TypeError("toy has',
          ("a_dtype_is_kept_or_refused_by_name", "int8"), "convert_inputs must raise ConversionError"),
    Fault("borrows, and says it does not", *declaring("borrows=False"),
          "copy_true_never_shares", "borrows=False, convert_inputs must copy"),
    Fault("misreads a shared layout", IMPORT,
          "    return [Tensor(a.ravel('K').reshape(a.shape)) for a in arrays]",
          ("copy_false_shares_or_raises", "fortran"), "convert_inputs misreads this layout"),
    Fault("needs more alignment than it says",
          *before(IMPORT, "assert all(array.ctypes.data % 32 == 0 for array in arrays)"),
          "the_declared_alignment_is_enough", "Raise `alignment`", given=(declaring("alignment=16"),)),
    Fault("lends a writable view", READ_ONLY_VIEWS, EXPORT,
          "an_immutable_array_cannot_be_written_through_a_view", "convert_outputs must flag views",
          given=(declaring("mutable=False"), (EXPORT, READ_ONLY_VIEWS))),
    Fault("exports through one buffer", EXPORT,
          "    kept.append(arrays[0].data.copy()); kept[0][...] = kept[-1]; return [kept[0]]",
          "a_view_outlives_its_array", "convert_outputs must keep the array's memory alive"),
    Fault("wraps wide integers", "Tensor(array) for",
          "Tensor(array.astype('i') if array.dtype == 'l' else array) for",
          "a_models_integers_are_narrowed_only_if_they_fit", "convert_inputs must raise ConversionError"),
    Fault("cleans NaN on the way in", "Tensor(array) for", "Tensor(np.nan_to_num(array)) for",
          "special_values_survive", "convert_outputs must keep NaN"),
    Fault("exports a sparse array", "isinstance(array, SparseTensor)", "False",
          "arrays_that_are_not_dense_are_refused", "convert_outputs must raise ConversionError"),
    Fault("reorders arrays", IMPORT, f"{IMPORT}[::-1]",
          "nesting_survives", "convert_inputs must keep the arrays in order"),
    Fault("returns NumPy's arrays", IMPORT, "    return list(arrays)",
          ("any_layout_converts", "aligned", None), "convert_inputs must return its own arrays"),
]

DECLARATION = [
    Fault("misspells a model type", "support.toy.nn.Module", "support.toy.nn.Modul",
          "a_model_is_found_by_its_type", "`model_types` and `claims` must cover"),
    Fault("trains a copy", "ToyHandle(native, native)", "ToyHandle(*[deepcopy(native)] * 2)",
          "the_users_own_object_is_trained", "adapt must train the user's object in place"),
    Fault("writes to fixed arrays", STEPPED, "variable.value.data[...] = weight",
          "fixed_arrays_keep_their_values", "no `fixed_arrays`", given=(declaring("fixed_arrays=True"),)),
    Fault("is mutable, and says it is not", *declaring("mutable=False"),
          ("a_model_that_writes_to_its_input_leaves_the_callers_alone", False),
          "Declare the Plugin `mutable`"),
    Fault("lets the caller reach the residuals", *declaring("borrows=False"),
          "changing_arrays_after_the_forward_pass_changes_no_gradient", "Check the Plugin's `borrows`"),
    Fault("has a demo stage of one width", '(n_in, n_out), "f"), np.zeros(n_out,',
          '(n_in, 8), "f"), np.zeros(8,', "the_demo_stage_has_the_widths_asked_for",
          "demo_stage must return a layer"),
]

FORWARD = [
    Fault("gives wrong outputs", *before(RAN, "outputs = [y * 1.001 for y in outputs]"),
          RIGHT, "forward gives wrong outputs"),
    Fault("keeps the first batch size",
          *before(RUN, "kept.append(inputs[0].shape); inputs[0].data[kept[0][0]:] = 0"),
          "batch_sizes_may_vary", "forward reuses a trace for another shape"),
    Fault("reports no dtypes", "tuple(dict.fromkeys(dtypes))", "()",
          "float64_is_cast_and_its_gradient_cast_back", "get_placement must give the weights' dtypes"),
    Fault("keeps residuals on the handle", *before(UNPACK, "residuals = forward(handle, *handle.last)[2]"),
          ("two_passes_keep_their_own_residuals", (0, 1)), "overwrote an earlier one's outputs or residuals",
          given=(REMEMBER_INPUTS,)),
    Fault("takes its mode from `wanted`", RUN, RUN.replace("train,", "wanted is not None,"),
          "inference_mode_is_separate_from_wanting_gradients", "forward must take its mode from `train`"),
    Fault("trains only with gradients", RUN, RUN.replace("train,", "train and wanted is not None,"),
          "inference_mode_is_separate_from_wanting_gradients", "forward must follow `train` also when"),
    Fault("keeps state only with gradients", RAN, f"{RAN}\n        set_variables(handle, old)",
          "statistics_move_in_training_although_no_gradient_is_wanted", "must keep its new state also",
          given=(before(RUN, "old = get_variables(handle).state"),)),
    Fault("gives a loss an axis", *before(RAN, "outputs = [y if y.shape else y * [1] for y in outputs]"),
          "a_0d_output_stays_0d", "must keep the shape of a 0-d array"),
    Fault("computes in float32", *before(RAN, "outputs = [y.astype('f').astype(y.dtype) for y in outputs]"),
          FLOAT64, "forward must compute in the weights' dtype"),
    Fault("sets the mode of the root alone", "        part.training = train",
          "        module.training = train", "every_part_follows_the_mode",
          "forward must set the mode of every part"),
    Fault("never trains", "part.training = train", "part.training = False",
          "dropout_backward_uses_the_forward_mask", "forward leaves dropout off"),
    Fault("draws one mask for ever", *before(RUN, "seed(0)"),
          "dropout_backward_uses_the_forward_mask", "each forward pass must draw a new mask"),
    Fault("runs twice", *before(RUN, RUN.strip()), STATISTICS, "statistics must move exactly once"),
    Fault("cleans NaN in the output", *before(RAN, "outputs[0].data = np.nan_to_num(outputs[0].data)"),
          "a_nan_is_not_hidden", "forward must pass a NaN on"),
    Fault("makes floats of integer outputs", *before(RAN, "outputs = [y.astype('f') for y in outputs]"),
          "an_integer_output_passes_by", "forward must keep an integer output"),
    Fault("drops keywords", "handle.module(*args, **kwargs)", "handle.module(*args)",
          "keywords_and_constants_reach_a_function", "forward must pass on all of `structure"),
    Fault("keys a trace by shapes alone", *before(RUN, "kept.append(structure); structure = kept[0]"),
          "keywords_and_constants_reach_a_function", "key any trace by `structure`"),
    Fault("sorts an output's keys", "flatten(handle.module(*args, **kwargs))",
          "flatten(dict(sorted(handle.module(*args, **kwargs).items())))",
          "a_functions_params_and_outputs_keep_their_nesting", "forward must return `flatten(output)`"),
    Fault("keeps a Python value in a trace",
          *before(RAN, "kept.append(outputs[0].data); outputs[0].data = kept[0]"),
          ("a_changed_python_value_is_seen", "auto"), "forward must give the eager answer"),
    Fault("keeps new state in inference", NEW_STATE, "        for name in new_state:",
          "only_a_training_pass_keeps_a_functions_new_state", "forward must drop the new state unless"),
    Fault("drops new state", NEW_STATE, "        for name in ():",
          "only_a_training_pass_keeps_a_functions_new_state", "forward must keep the new state"),
    Fault("stays broken after an error", RUN,
          f"    kept.append(1)\n{RUN}\n    outputs[0].data *= len(kept); kept.clear()",
          "a_wrong_input_names_the_layer_and_the_model_carries_on",
          "a forward pass that raised left the handle"),
    Fault("ignores `precision`", "= precision and numpy_dtype(precision)", "= None",
          HALF, "forward must really compute in `precision`"),
    Fault("returns half precision", 'y.astype("f") if', "y if", HALF,
          "forward and backward must return float32"),
    Fault("rounds the weights",
          *before(RAN, "for w in trained.values(): w.data = w.data.astype('e').astype('f')"), HALF,
          "forward must cast copies to `precision`"),
    Fault("builds after it has listed the weights",
          "    initialize(handle, inputs)\n    trained = {name: each.value",
          "    old = get_variables(handle).params; initialize(handle, inputs)\n"
          "    trained = {name: old.get(name)",
          ("a_lazy_layer_is_built_by_its_first_input", "begin_update"),
          "forward must build a lazy layer before"),
]

MODES = [
    Fault("leaks the mode", "            part.training = flag", "            pass",
          "no_call_leaks_a_mode", "forward changed a mode"),
    Fault("restores each part to the root's mode", "part.training = flag", "part.training = flags[module]",
          "each_part_keeps_its_own_mode",
          "forward changed a mode or flag: put back what was there, part by part"),
    Fault("restores to training mode", "part.training = flag", "part.training = True",
          "each_part_keeps_its_own_mode", "forward changed a mode"),
    Fault("restores nothing after an error", "        yield\n    finally:",
          "        yield\n    except OSError:\n        raise\n    else:", "no_call_leaks_a_mode",
          "a forward pass that raised changed a mode"),
    Fault("restores nothing after Ctrl-C", "        yield\n    finally:",
          "        yield\n    except KeyboardInterrupt:\n        precision_before = 'f'\n"
          "        raise\n    finally:",
          "an_interrupt_leaks_no_mode", "forward leaves a mode changed after Ctrl-C"),
    Fault("leaks autocast", "nn.settings.precision = precision_before", "pass",
          ("mixed_precision_leaks_no_mode", "bfloat16"), "forward changed a mode"),
    Fault("leaks a mode in backward", *before(UNPACK, "handle.module.training = False"),
          "no_call_leaks_a_mode", "backward changed a mode"),
    Fault("leaks a mode in saving",
          *before("    return set_variables(handle, arrays)", "handle.module.training = False"),
          "no_call_leaks_a_mode", "serialize or deserialize changed a mode"),
    Fault("silences NumPy", *before(UNPACK, "np.seterr(all='ignore')"),
          "no_call_changes_a_setting_of_numpy_or_python", "backward changed a mode"),
]

BACKWARD = [
    Fault("averages over the batch",
          *before(RETURN, "weight_grads = {n: g * (1 / 6) for n, g in weight_grads.items()}"), RIGHT,
          "backward gives wrong weight gradients"),
    Fault("puts zeros in None's place", SEEDED,
          "[(y, dy or Tensor(0 * y.data)) for y, dy in zip(outputs, grads, strict=True)]", (IDLE_WEIGHT, 0),
          "backward must leave out a weight that only feeds outputs whose gradient is None"),
    Fault("pulls back from the first output alone", SEEDED,
          f"{SEEDED.replace('(outputs, grads', '(outputs[:1], grads[:1]')}", (IDLE_WEIGHT, 1),
          "backward must treat a None gradient as zero"),
    Fault("puts ones in None's place", SEEDED,
          "[(y, dy or Tensor(1 + 0 * y.data)) for y, dy in zip(outputs, grads, strict=True)]",
          "nested_state_is_carried_and_differentiated", "backward must treat a None gradient as zero"),
    Fault("needs one gradient at least", *before(UNPACK, "next(grad for grad in grads if grad)"),
          "all_gradients_may_be_none", "when all `grads` are None, backward must"),
    Fault("drops the conjugate coming out", FOUND, "grad", "complex_gradients_follow_torchs_convention",
          "backward must follow torch's convention"),
    Fault("drops both conjugates", "np.conj", "np.asarray", "complex_gradients_follow_torchs_convention",
          "backward must follow torch's convention",
          given=((FOUND, "Tensor(flip(grad.data))"), ("dy.conj()", "Tensor(flip(dy.data))"),
                 before(UNPACK, "flip = np.conj"))),
    Fault("drops the conjugate going in", "dy.conj()", "dy",
          "complex_gradients_follow_torchs_convention", "backward must follow torch's convention"),
    Fault("takes zero for unused", "weight_grads.items() if grad is not None",
          "weight_grads.items() if grad.data.any()", "a_weight_whose_gradient_is_zero_still_decays",
          "backward must give a used weight's gradient"),
    Fault("gives an unused weight zeros", RETURN,
          "    return input_grads, {n: g or Tensor(0 * weights[n].data) for n, g in weight_grads.items()}",
          ("an_unused_weight_does_not_move", False),
          "backward must leave out a weight that forward did not use"),
    Fault("gives an unused input zeros",
          *before(RETURN, "input_grads = [g or x * 0 for g, x in zip(input_grads, inputs)]"),
          "an_unused_input_gets_none_and_a_repeated_output_counts_twice",
          "backward must give None, not zeros"),
    Fault("counts a repeated output once", SEEDED, f"list(dict({SEEDED}).items())",
          "an_unused_input_gets_none_and_a_repeated_output_counts_twice", "backward must sum the gradients"),
    Fault("skips an output that is a weight", "if dy is not None]", "if dy is not None and y.parents]",
          "an_output_is_no_alias_of_an_input_or_a_weight",
          "backward must reach a weight that is returned as it is"),
    Fault("replays with the last pass's mode",
          *before(UNPACK, "residuals = forward(handle, *handle.last)[2]"),
          "an_inference_mode_gradient_uses_the_statistics_of_its_own_pass", "backward must see the state",
          given=(REMEMBER_INPUTS,)),
    Fault("frees reusable residuals", *before(RETURN, "outputs.clear()"),
          REUSE, "backward must leave residuals whole"),
    Fault("forgets the weights of reusable residuals", *before(RETURN, "weights.clear()"),
          REUSE, "backward must leave residuals whole"),
    Fault("takes `inputs_only` for good", "        weights = {}\n", "        weights.clear()\n",
          INPUTS_ONLY, "`inputs_only` must hold for one backward alone"),
    Fault("takes `inputs_only` for weights only", "        weights = {}\n", "        inputs = [None]\n",
          INPUTS_ONLY, "backward must give the inputs' gradients with `inputs_only`"),
    Fault("adds up the gradients of reusable residuals", RETURN,
          "    sums = vars(outputs[0]).setdefault('sums', {})\n"
          "    sums |= {name: grad + sums.get(name, 0) for name, grad in weight_grads.items()}\n"
          "    return input_grads, dict(sums)", REUSE, "hold only that call's gradients"),
    Fault("answers from one buffer of reusable residuals", RETURN,
          "    buffer = vars(outputs[0]).setdefault('buffer', input_grads[0])\n"
          "    buffer.data[...] = input_grads[0].data\n"
          "    return [buffer], weight_grads", REUSE, "give each call new arrays"),
    Fault("adds an own loss once for reusable residuals", "    if loss is not None:",
          "    if loss is not None and loss not in kept:\n        kept.append(loss)",
          "an_own_loss_follows_the_loss_scale", "backward must add an own loss in each call"),
    Fault("asks only whether the first input is wanted", "x if is_wanted else", "x if wanted.inputs[0] else",
          "one_input_among_several_may_be_wanted", "must follow each flag in `wanted.inputs`"),
    Fault("takes one wanted input for all", "x if is_wanted else", "x if any(wanted.inputs) else",
          "one_input_among_several_may_be_wanted", "give None for the other inputs"),
    Fault("divides by an empty batch's size", FOUND, "grad * (np.sum(n := len(grads[0].data)) / n)",
          "an_empty_batch_gives_zero_gradients_or_raises", "backward must give zeros for the weights"),
    Fault("ignores `wanted`", "x if is_wanted else None", "x",
          "each_gradient_may_be_wanted_alone", "backward must give None for an input that is not `wanted`"),
    Fault("records only for an input", RAN,
          "    wanted = wanted._replace(weights=any(wanted.inputs))\n" + RAN,
          "each_gradient_may_be_wanted_alone", "backward is wrong when no input is `wanted`"),
    Fault("records only for weights", "x if is_wanted else None", "x if is_wanted and trained else None",
          "a_layer_without_weights_passes_gradients_on", "backward must give input gradients although"),
    Fault("gives wide gradients", FOUND, "grad.astype('d')",
          "gradients_are_like_what_they_belong_to", "backward gives a gradient of float64"),
    Fault("keeps a bias's batch axis", FOUND, "Tensor(np.atleast_2d(grad.data))",
          "gradients_are_like_what_they_belong_to", "backward gives a gradient of float32 (1, 3)"),
    Fault("misnames gradients", "{name: grad for name, grad in weight",
          "{name + ':0': grad for name, grad in weight", "gradients_are_like_what_they_belong_to",
          "backward must give a gradient for each input, and the weights'"),
    Fault("cleans NaN in gradients", FOUND, "Tensor(np.nan_to_num(grad.data))",
          "a_nan_is_not_hidden", "backward must pass a NaN on"),
    Fault("clips gradients", FOUND, "Tensor(grad.data.clip(-1e6, 1e6))",
          "gradients_of_any_size_are_kept", "backward must not clip or round"),
    Fault("runs a second pass", *before(UNPACK, "residuals = forward(handle, *handle.last)[2]"),
          "dropout_backward_uses_the_forward_mask", "backward used another mask", given=(REMEMBER_INPUTS,)),
    Fault("draws in backward", *before(UNPACK, "nn.generator.random()"),
          "a_backward_pass_draws_nothing", "backward must leave the random state"),
    Fault("takes the last use of a token", *before(RETURN, "weight_grads['table'].data[2] /= 2"),
          "token_ids_train_an_embedding", "backward must give an embedding's gradient dense and summed"),
    Fault("differentiates a frozen weight", " and each.trainable}", "}",
          "frozen_weights_are_named_and_get_no_gradient",
          "backward must leave out exactly the frozen weights"),
    Fault("ignores `loss_scale`", "np.float32(loss_scale)", "np.float32(1)",
          "an_own_loss_follows_the_loss_scale", "times `loss_scale`"),
    Fault("takes a `loss_scale` of 0 for 1", "np.float32(loss_scale)", "np.float32(loss_scale or 1)",
          "an_own_loss_follows_the_loss_scale", "backward must add the gradient of the layer's own loss"),
    Fault("drops an own loss without `grads`", "    if loss is not None:",
          "    if loss is not None and seeded:", "an_own_loss_follows_the_loss_scale",
          "backward must add an own loss also when"),
    Fault("reports no own loss", "    return residuals.loss", "    return None",
          "an_own_loss_is_reported", "own_loss must give the sum"),
    Fault("counts a regularizer twice", " and counts_now(each)", "",
          "a_regularizer_counts_once_in_a_pass", "forward must ask `counts_now`"),
]

VARIABLES = [
    Fault("loses the running mean", STATE, "state={}", STATISTICS,
          "get_variables must list running statistics"),
    Fault("lists state twice", PARAMS, PARAMS.replace("owners", "built"),
          ("the_variables_are_consistent", "batch_norm"),
          "get_variables lists a name in `params` and in `state`"),
    Fault("reverses aliases", "{name: first[each] for", "{first[each]: name for",
          ("the_variables_are_consistent", "tied"), "get_variables must map each further name"),
    Fault("lists a tied weight twice", "{name: variable for variable, name in self.first_names().items()}",
          "dict(self.module.variables())", TIED, "get_variables must list a tied weight once",
          given=(("owners=owners,", ""),)),
    Fault("numbers its weights", "names.setdefault(variable, name)",
          "names.setdefault(variable, f'{name}{id(self)}')", "names_follow_the_structure",
          "get_variables must not name weights by the order of creation"),
    Fault("names nothing frozen", FROZEN, "frozen=()", "frozen_weights_are_named_and_get_no_gradient",
          "get_variables must name ['bias', 'weight'] in `frozen`"),
    Fault("ignores one frozen weight", FROZEN, f"{FROZEN}[1:]",
          "frozen_weights_are_named_and_get_no_gradient",
          "get_variables must name ['bias', 'weight'] in `frozen`"),
    Fault("freezes all or nothing", "if not variable.trainable]",
          "if not any(w.trainable for w in owners.values())]", "one_weight_may_be_frozen_alone",
          "get_variables must name ['bias'] in `frozen`"),
    Fault("hides frozen weights", PARAMS, PARAMS.replace("()}", "() if variable.trainable}"),
          ("a_frozen_weight_never_moves_again", 2), "get_variables must keep frozen weights in `params`"),
    Fault("trains integers", "self.named[name].trainable = False", "pass",
          "an_integer_among_the_params_is_frozen", "get_variables must name in `frozen` the weights whose"),
    Fault("has no owners", "owners=owners,", "",
          ("a_layer_used_twice_gets_one_update", True), "get_variables must give its `owners`"),
    Fault("has one owner for every bias", "owners=owners,", "owners=owners | {'bias': nn},",
          "each_weight_has_an_owner_for_good",
          "get_variables must give each weight a weakly referenceable object"),
    Fault("takes the arrays for owners", "owners=owners,", f"{PARAMS.replace('params', 'owners')},",
          "each_weight_has_an_owner_for_good",
          "get_variables must give the same `owners` after set_variables"),
    Fault("is always built", "built=len(built) == len(first)", "built=True",
          ("a_lazy_layer_is_built_by_its_first_input", "initialize"), "get_variables must say `built=False`"),
    Fault("lists random state as state", STATE, "state=get_random_state()",
          "random_state_is_no_variable", "get_variables must leave random state out"),
    Fault("sets without answering", f"{SET}    return True", SET,
          "setting_variables_answers", "set_variables must return True"),
    Fault("sets nothing", SET, "        pass\n",
          "weights_are_read_and_set_as_copies", "set_variables must set the weights it is given"),
    Fault("sets the real part", SET, "        handle.named[name].value = Tensor(value.data.real)\n",
          "complex_gradients_follow_torchs_convention", "set_variables must keep the imaginary part"),
    Fault("cannot set state", SET, f"        if handle.named[name].is_weight: {SET.strip()}\n",
          "a_failed_chain_leaves_statistics_and_gradients_alone",
          "set_variables must be able to restore state"),
    Fault("keeps the caller's params", 'FunctionParams(params, "toy", nn.Variable)\n',
          'FunctionParams(params, "toy", nn.Variable, np.ndarray)\n'
          "        self.weights.arrays = {n: nn.Variable(a) for n, a in self.weights.arrays.items()}\n",
          "the_callers_params_are_not_trained", "adapt must copy a function's `params`"),
    Fault("copies in a swap", SWAP, "        handle.named[name].value = Tensor(values[name].data.copy())",
          SWAP_CHECK, "swap_variables must not copy"),
    Fault("gives back the new arrays", "    return before", "    return values",
          SWAP_CHECK, "swap_variables must return the arrays that were in use"),
    Fault("swaps in new owners", SWAP, "        setattr(handle.module, name, nn.Variable(values[name]))",
          SWAP_CHECK, "swap_variables must keep the `owners`"),
    Fault("swaps no state", SWAP, f"        if handle.named[name].is_weight: {SWAP.strip()}",
          "state_is_swapped_too", "swap_variables must swap `state`"),
    Fault("traces shapes in training mode", SHAPES, SHAPES.replace("False", "train"),
          (SHAPES_CHECK, "batch_norm"), "trace_shapes must change no variable"),
    Fault("draws while it traces shapes", SHAPES, SHAPES.replace("False", "train"),
          (SHAPES_CHECK, "dropout"), "trace_shapes must change no variable and draw nothing"),
    Fault("traces the input's shape", "Spec(y.shape, y.dtype) for y in outputs", "spec for spec in inputs",
          (SHAPES_CHECK, "dense"), "trace_shapes gives"),
    Fault("writes a constraint", "np.maximum(handle.named[name].value.data, 0)",
          "np.maximum(data := handle.named[name].value.data, 0, out=data)",
          "a_constraint_is_reported_and_not_written", "constrain must not write"),
    Fault("swaps the widths", "Widths(*handle.module.weight.value.shape)",
          "Widths(*handle.module.weight.value.shape[::-1])", "reported_widths_are_true", "get_widths gives"),
    Fault("initializes anew",
          *before("        handle.module.build(inputs[0].shape[-1])", "handle.module.weight.value = None"),
          "initializing_keeps_existing_weights", "initialize must leave existing weights alone"),
    Fault("resizes from scratch", 'overlay(variable.value.data, np.full(shape, 0.1, "f"))',
          'np.full(shape, 0.1, "f")', RESIZE_CHECK, "resize must keep the trained weights"),
    Fault("resizes to float64", 'np.full(shape, 0.1, "f")', "np.full(shape, 0.1)", RESIZE_CHECK,
          "resize must keep the dtype"),
    Fault("pretends to resize", 'raise cg.NotSupportedError("only a Dense can be resized")', "return True",
          "a_refused_resize_changes_nothing", "resize must raise NotSupportedError"),
    Fault("misnames a device", '["cpu", "gpu:0"]', '["cpu", "cuda:0"]',
          "an_absent_device_is_refused_and_the_model_stays_whole", "list_devices must give"),
    Fault("returns no context for full precision", "return contextlib.nullcontext()", "return True",
          "full_precision_is_a_context_that_ends", "full_precision must return a new context manager"),
    Fault("leaves full precision on after an error", "try:\n        yield\n    finally:  # full",
          "yield\n    if True:", "full_precision_is_a_context_that_ends", "restore its flags in `finally`",
          given=(("    return contextlib.nullcontext()",
                  "    return without_tf32()\n@contextlib.contextmanager\ndef without_tf32():\n"
                  "    nn.settings.precision = np.dtype('f')\n    try:\n        yield\n    finally:  # full\n"
                  "        nn.settings.precision = None"),)),
    Fault("only moves to the GPU", "handle.device = device", "handle.device = 'gpu:0'",
          "gradients_and_optimizer_state_follow_the_weights", "get_placement must report where to_device",
          device="gpu"),
]

OPTIMIZERS = [
    Fault("adds epsilon where Keras does", "rule.apply(",
          "type(rule)(rule.beta1, rule.beta2, rule.eps / step.bias2**0.5).apply(", ADAM,
          "create_optimizer departs from rule.apply"),
    Fault("keeps the first learning rate",
          *before(APPLY, "kept.lr = getattr(kept, 'lr', step.lr); step = step._replace(lr=kept.lr)"), ADAM,
          "each `step` is read anew"),
    Fault("steps in float32", "np.asarray(weight,", "np.asarray(weight.astype('f'),",
          FLOAT64, "must not round a float64 weight"),
    Fault("ignores clipping", *before(APPLY, "step = step._replace(grad_scale=1.0)"),
          ("the_optimizer_follows_the_shared_rule", "momentum"), "create_optimizer departs from rule.apply"),
    Fault("averages with the decay",
          *before(APPLY, "step = step if grads else step._replace(lr=1 - step.lr)"),
          "averages_are_used_and_restored", "create_optimizer gets AverageRule wrong"),
    Fault("scales gradients in place",
          *before(APPLY, "grad *= step.grad_scale; step = step._replace(grad_scale=1.0)"), (STEPPERS, "sgd"),
          "create_optimizer must not write to `grads`"),
    Fault("keeps slots to itself", *before("    def stepper(grads, step):", "slots = deepcopy(slots)"),
          (STEPPERS, "adam"), "create_optimizer must step only its `names`, read `slots` anew"),
    Fault("keeps slots from checkpoints", *before("    def stepper(grads, step):", "slots = deepcopy(slots)"),
          ("training_resumes_exactly", False), "keep `slots` current"),
    Fault("adds up norms", f"float(np.sqrt(sum(np.sum({NORM}) for array in arrays)))",
          "float(sum(np.linalg.norm(array.data) for array in arrays))", NORM_CHECK,
          "gradient_norm must give the 2-norm"),
    Fault("squares in half precision", NORM, "np.abs(array.data) ** 2", NORM_CHECK,
          "gradient_norm must square and sum"),
    Fault("skips NaN in a norm", f"np.sum({NORM})", f"np.nansum({NORM})", NORM_CHECK,
          "gradient_norm must not be finite"),
    Fault("hides an overflow", FOUND, "Tensor(np.nan_to_num(grad.data, nan=1, posinf=1, neginf=-1))",
          "an_overflow_skips_the_whole_chains_step", "backward must let float16 overflow"),
    Fault("steps with its own rate", "- 0.1 * self", "- 0.2 * self",
          "a_native_optimizer_steps_its_layer", "adapt_optimizer's step must apply the native optimizer"),
    Fault("steps every weight", "        for name, grad in grads.items():",
          "        zeros = {name: each.value * 0 for name, each in self.handle.named.items()}\n"
          "        for name, grad in (zeros | grads).items():",
          "a_native_optimizer_steps_only_the_named_weights", "adapt_optimizer must leave alone a weight"),
    Fault("loses the step count", 'self.optimizer.count = int(state["count"])', "pass",
          "a_native_optimizer_resumes_with_its_step_count", "adapt_optimizer must keep the step count"),
    Fault("merges loaded state", "self.optimizer.slots = slots", "self.optimizer.slots |= slots",
          "a_native_optimizers_state_is_replaced_whole", "adapt_optimizer must replace all earlier state"),
    Fault("loads another optimizer's state",
          "any(slot not in self.optimizer.slot_names for _, slot in slots)", "False",
          "another_kind_of_native_optimizers_state_is_refused", "adapt_optimizer must raise CheckpointError"),
    Fault("names slots its own way", '"{name}/{slot}"', '"{slot}/{name}"',
          "a_native_optimizers_state_follows_a_resize", "adapt_optimizer must name its arrays"),
]

FILES = [
    Fault("loads nothing", "return set_variables(handle, arrays)", "return True",
          "weights_load_into_another_model", "serialize or deserialize lost a weight"),
    Fault("saves nothing", "return {name: variable.value for name, variable in handle.named.items()}",
          "return {}", "another_models_file_changes_nothing", "serialize must give every weight"),
    Fault("saves no state", "variable in handle.named.items()}\n\n\n@hookimpl\ndef deserialize",
          "variable in handle.named.items() if variable.is_weight}\n\n\n@hookimpl\ndef deserialize",
          "running_statistics_are_saved", "a checkpoint lost the running mean"),
    Fault("loads all or nothing", "set_variables(handle, arrays)",
          "set_variables(handle, {n: arrays[n] for n in handle.named})",
          "a_checkpoint_uses_the_variables_names_and_may_load_in_part", "deserialize must load the arrays"),
    Fault("writes half precision", "each.value.data for", "each.value.data.astype('e') for",
          "the_native_file_round_trips", "read_native must read what write_native wrote"),
    Fault("writes a second file",
          *before('    with path.open("wb") as file:', "path.with_suffix('.index').touch()"),
          "the_native_file_round_trips", "write_native must write `path` alone"),
    Fault("writes no state", "each in handle.named.items()})",
          "each in handle.named.items() if each.is_weight})", "the_native_file_holds_running_statistics",
          "write_native and read_native must keep `state`"),
    Fault("loads while it reads",
          *before("        return dict(file)", "set_variables(handle, cg.convert(dict(file), 'toy'))"),
          "reading_a_native_file_changes_nothing",
          "read_native must return the arrays, and leave the handle"),
    Fault("claims every file", "not zipfile.is_zipfile(path)", "False",
          "reading_a_native_file_changes_nothing", "read_native must return None"),
    Fault("drops unknown entries", "return dict(file)",
          "return {n: file[n] for n in file if n in handle.named}",
          "a_native_files_other_entries_are_reported", "read_native must also return the entries"),
    Fault("unpickles", "np.load(path)", "np.load(path, allow_pickle=True)",
          "loading_runs_no_code", "read_native ran code from a file"),
    Fault("copies shallowly", COPY, "    module = handle.module",
          "a_copy_trains_independently_under_one_optimizer", "copy must share no weight"),
    Fault("copies no function", COPY, f"{COPY} if not handle.is_function else handle.module",
          "a_copy_of_a_function_has_params_of_its_own", "copy must give a function `params` of its own"),
    Fault("shares state with a copy",
          *before(COPY, "memo |= {id(v): v for v in handle.named.values() if not v.is_weight}"),
          ("a_clone_has_running_statistics_of_its_own", "copy"), "copy must share no state"),
    Fault("thaws a copy", COPY, f"{COPY}\n    for _, each in module.variables(): each.trainable = True",
          "a_copy_keeps_its_weights_frozen", "copy must keep frozen weights frozen"),
    Fault("ignores `memo`", COPY, "    module = deepcopy(handle.module)",
          "a_copy_keeps_ties_between_layers", "copy must pass `memo` on"),
    Fault("leaves `native` stale", "ToyHandle(native, native)", "ToyHandle(native, deepcopy(native))",
          "a_used_model_pickles", "`handle.native` and `handle.params` must hold the current weights"),
]

RANDOM = [
    Fault("seeds nothing", "nn.generator.bit_generator.state = np.random.PCG64(value).state", "pass",
          "a_seed_decides_the_masks", "seed must seed every generator"),
    Fault("has one seed", "PCG64(value)", "PCG64(0)", "a_seed_decides_the_masks",
          "seed must use its `value`"),
    Fault("reseeds nothing", "return seed(value)", "return True", RESEED_CHECK,
          "reseed must make the next draws"),
    Fault("reseeds NumPy too", *before("    return seed(value)", "np.random.seed(value); np.random.random()"),
          RESEED_CHECK, "reseed must touch only what set_random_state puts back"),
    Fault("restores no random state",
          'nn.generator.bit_generator.state = json.loads(state["generator"].tobytes())', "pass",
          "random_state_repeats_the_next_draws", "get_random_state and set_random_state must cover"),
    Fault("counts calls, not draws", "drawn.count + size", "drawn.count + 1",
          "fixed_draws_keep_everything_and_are_counted", "fix_draws counts 1 of 256"),
    Fault("leaves draws fixed", "nn.settings.on_draw = None", "pass",
          "fixed_draws_keep_everything_and_are_counted", "fix_draws must end with its context"),
]

DERIVATIVES = [
    Fault("has a wrong jvp", "    def zeros_like(self",
          "    def jvp(self, f, xs, dxs):\n        return f(xs)\n\n    def zeros_like(self",
          "forward_derivatives_are_right", "derive gives a wrong forward derivative"),
    Fault("detaches a pullback", "[x.alias() for x in primals]", "[Tensor(x.data) + x * 0 for x in primals]",
          "second_derivatives_are_right_in_both_modes", "derive gives a wrong second derivative"),
    Fault("does not nest", "[x.alias() for x in primals]", "[Tensor(x.data) + x * 0 for x in primals]",
          "third_derivatives_are_right", "derive gives a wrong third derivative"),
    Fault("maps one example", "x[row]", "x[0]",
          "a_mapped_backward_pass_equals_a_loop", "derive gives a wrong mapped result"),
    Fault("draws anew in derive", *before(DERIVE, "nn.generator.random()"),
          "a_derivative_sees_the_mask_of_its_pass", "derive must draw what forward draws"),
    Fault("rewinds the draws after a mapped pass", *before("    return answer", "set_random_state(draws)"),
          "a_mapped_pass_moves_the_random_state_as_forward_does", "leave the random state moved"),
    Fault("keeps one example's statistics", "len(new_states) > 1", "False",
          "a_mapped_pass_raises_if_its_examples_move_state_apart", "at order 0, derive must raise"),
    Fault("derives in inference mode", DERIVE, DERIVE.replace("train", "False"),
          "a_derivative_leaves_the_running_statistics_alone", "derive must run in training mode"),
]

LOAD = [
    Fault("keeps the last output", *before(RAN, "handle.last = outputs"),
          "a_dropped_pass_is_freed", "an output outlives its pass: forward must keep"),
    Fault("leaks every output", *before(RAN, "kept.append(outputs[0].data)"), "memory_stays_flat",
          "objects pile up"),
    Fault("leaks one array a step", *before(UNPACK, "kept.append(residuals.outputs[0].data.copy())"),
          "memory_stays_flat", "forward must keep a pass's arrays in the residuals"),
    Fault("keeps state on the tape",
          *before(RAN, "for x in get_variables(handle).state.values() if train else (): x.graph = old"),
          "memory_stays_flat", "objects pile up", given=(before(RUN, "old = get_variables(handle).state"),)),
    Fault("caches by learning rate",
          *before(APPLY, "vars(handle).setdefault('traces', {})[step.lr] = object()"), "memory_stays_flat",
          "objects pile up"),
    # Pages of an anonymous map are resident once they are written to, and Python counts no object for them.
    Fault("leaks outside Python", *before(UNPACK, "kept[0].write(residuals.outputs[0].data.tobytes())"),
          "memory_outside_python_stays_flat", "memory grows by",
          given=(before("plugin = Plugin(", "import mmap; kept.append(mmap.mmap(-1, 2**28))"),)),
    Fault("sets the mode for one thread", "part.training = train",
          f"part.training = train or not {IN_MAIN_THREAD}", "threads_may_share_a_model_to_predict",
          "threads disturb each other in forward"),
    Fault("records in one thread", "if wanted.weights else", f"if wanted.weights and {IN_MAIN_THREAD} else",
          "threads_may_each_train_a_model", "forward or backward shares state between threads"),
]
# fmt: on

FAULTS = [
    *ARRAYS, *DECLARATION, *FORWARD, *MODES, *BACKWARD, *VARIABLES, *OPTIMIZERS, *FILES, *RANDOM,
    *DERIVATIVES, *LOAD,
]  # fmt: skip
