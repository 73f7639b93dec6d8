"""Other libraries' private names: each is still there, and nothing but ``snugpack.private`` reaches for one."""

import ast
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import snugpack
from snugpack.private import torch as private_torch

SOURCE = Path(snugpack.__file__).parent

# Each name is looked for as an attribute of its owner or, if only instances have it, in the owner's source.
OWNERS = {
    "torch.utils._pytree": "tree_flatten tree_leaves tree_map tree_map_only tree_unflatten",
    "torch.utils": "_pytree",
    "torch.cpu": "_is_amx_tile_supported",
    "torch:Tensor": "_version _backward_hooks _post_accumulate_grad_hooks",
    "torch.nn:Module": (
        "_forward_pre_hooks _forward_hooks _backward_pre_hooks _buffers _modules _parameters _compiled_call_impl"
    ),
    "torch.nn.modules.module": (
        "_global_forward_pre_hooks _global_forward_hooks _global_backward_pre_hooks _global_backward_hooks"
    ),
    "torch.nn.parallel:DistributedDataParallel": "_pre_forward _post_forward _get_active_ddp_module",
    "torch.autograd": "_is_checkpoint_valid",
    "torch:_C": "_current_graph_task_id _autograd",
    "torch:_C._autograd": "_get_current_graph_task_keep_graph _top_saved_tensors_default_hooks",
    "torch._dynamo.eval_frame": "_orig_mod _torchdynamo_orig_callable",
    "torch.optim.lr_scheduler:LRScheduler": "_last_lr",
    "torch.ops:aten": (
        "_flash_attention_forward _flash_attention_backward _efficient_attention_forward _efficient_attention_backward "
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
    ),
    "torch.ops:mkldnn": "_linear_pointwise",
    "transformers:Trainer": (
        "_prepare_inputs _prepare_input _get_num_items_in_batch _save_checkpoint _get_output_dir _load_from_checkpoint "
        "_load_best_model _init_training_state _run_epoch _set_signature_columns_if_needed _signature_columns "
        "_push_from_checkpoint _tr_loss _total_loss_scalar _globalstep_last_logged _loss_shifts_labels "
        "_get_collator_with_removed_columns _save"
    ),
    "transformers:TrainingArguments": "_n_gpu",
    "transformers:PreTrainedConfig": "_attn_implementation",
    "transformers:PreTrainedModel": (
        "_gradient_checkpointing_func _no_split_modules _can_record_outputs _keys_to_ignore_on_load_unexpected "
        "_keys_to_ignore_on_load_missing"
    ),
    "transformers.core_model_loading": "_weight_conversions",
    "transformers.integrations.hub_kernels": "get_kernel FLASH_ATTN_KERNEL_VERSIONS",
    "torch.nn.attention._fa4": "_flash_attn_fwd _flash_attn_bwd",  # which calls them too
    "trl.trainer.utils": "_use_triton",
    "transformers.utils.hub": "_raise_exceptions_for_missing_entries",
    "peft.tuners.tuners_utils": "_check_lora_target_modules_mamba _disable_adapters _active_adapter",
    "openpyxl.worksheet._read_only:ReadOnlyWorksheet": "_get_source",
    "datasets:Dataset": "_fingerprint",
    "diffusers:ModelMixin": "_supports_gradient_checkpointing",
    "diffusers:ConfigMixin": "_class_name",
    "diffusers.loaders.single_file_utils": (
        "create_diffusers_clip_model_from_ldm infer_diffusers_model_type DIFFUSERS_DEFAULT_PIPELINE_PATHS"
    ),
    "trl:SFTTrainer": "_is_vision_dataset _total_train_tokens _metrics",
    "trl:DPOTrainer": "_prepare_dataset",
    "trl:GRPOTrainer": "_buffered_inputs _get_per_token_logps_and_entropies",
    "trl:RLOOTrainer": "_buffered_inputs _get_per_token_logps_and_entropies",
    "trl:DistillationTrainer": "_buffered_inputs",
}
ON_THE_HUB = {"_ops"}  # of kernels-community/flash-attn3. Without it, the next kernel is taken
LISTED = {name for names in OWNERS.values() for name in names.split()} | ON_THE_HUB


def is_there(owner, name):
    if hasattr(owner, name):
        return True
    has_source = inspect.isclass(owner) or (inspect.ismodule(owner) and not owner.__name__.startswith("torch.ops"))
    return has_source and re.search(rf"\b{name}\b", inspect.getsource(owner)) is not None


def names_in(file, *, strings):
    """The names with one leading underscore that a file reads, and those that it defines for itself."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()) | ast.arg(name):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) | ast.keyword(str(name)):
                used.add(name)
            case ast.ImportFrom(str(path)) | ast.alias(path):
                used.update(path.split("."))
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr" | "replaced"), [_, ast.Constant(name), *_]):
                used.add(name)
            case ast.Constant(str(name)) if strings:
                used.add(name)
    return {name for name in used if re.fullmatch(r"_[a-z]\w*", name)}, defined


@pytest.mark.parametrize("owner", OWNERS)
def test_no_private_name_has_gone_from_its_library(owner):
    found = resolve_name(owner.replace("torch.ops:", "torch:ops."))
    assert [name for name in OWNERS[owner].split() if not is_there(found, name)] == []


def test_a_name_that_is_gone_would_be_noticed():
    owners = resolve_name("transformers:Trainer"), resolve_name("torch:ops.aten")
    assert not any(is_there(owner, "_save_checkpoin") for owner in owners)
    assert callable(private_torch.operator("cpu flash"))


def test_every_private_name_in_use_is_listed_here():
    for file in SOURCE.glob("private/*.py"):
        used, defined = names_in(file, strings=True)
        assert used - defined - LISTED == set(), file.name


def test_the_rest_of_the_source_uses_none():
    files = [file for file in SOURCE.rglob("*.py") if file.parent.name != "private"]
    found = {str(file.relative_to(SOURCE)): names_in(file, strings=False) for file in files}
    ours = set().union(*(defined for _, defined in found.values()))
    assert {name: used - ours for name, (used, _) in found.items() if used - ours} == {}
