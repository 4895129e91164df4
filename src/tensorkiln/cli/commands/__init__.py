"""Every command, with its flags."""

from typing import Any

from tensorkiln.cli.commands import debug, editing, engines, inspection

COMMANDS = (*engines.COMMANDS, *debug.COMMANDS, *editing.COMMANDS, *inspection.COMMANDS)
GROUPS = {
    "debug": "find where error is made, and what to do about it",
    "inspect": "describe a model, an engine or saved data",
    "surgeon": "edit an ONNX model",
    "check": "find what is wrong with an ONNX model",
    "data": "join files of saved inputs or outputs",
}

_UNSET = (
    "model target precision_plan save_precision_plan max_error calibration_cache calibration_method level "
    "workspace precision_constraints load_timing_cache save_timing_cache weights model_type external_data_dir "
    "log_file data_loader_script data_loader_func_name seed iterations int_min int_max float_min float_max "
    "against optimization_profile save_inputs save_outputs"
)
_EMPTY = (
    "notes custom_ops types layer_precisions output_types pools tensor_dtypes shapes min_shapes opt_shapes "
    "max_shapes load_inputs load_outputs val_range runners providers"
)
#: What shared code reads, for the commands that have no flag for it.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(_UNSET.split()),
    **dict.fromkeys(_EMPTY.split(), ()),
    **dict.fromkeys(("refittable", "strongly_typed", "noBuilderCache"), False),
    **dict.fromkeys(("verbose", "quiet"), 0),
}
