"""Every causal language model of the installed transformers passes, as most have no row in families.py."""

import json
import warnings

import pytest
import torch

from layerproof.core.findings import Finding
from layerproof.stages.structure.configs import architectures
from layerproof.stages.structure.context import StructureContext
from layerproof.stages.structure.quantisation import siblings
from layerproof.stages.structure.tensors import layers, parts, shapes, wrappers
from tests.support.headers import from_headers

EXPERTS = 16
QUESTIONS = (architectures, wrappers, layers, parts, shapes, siblings)


def as_saved(model_type):
    """Its default config with fewer experts, and the names and shapes that save_pretrained would write."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    config = AutoConfig.for_model(model_type)
    for key in ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"):
        if type(count := getattr(config.get_text_config(), key, None)) is int and count > EXPERTS:
            setattr(config.get_text_config(), key, EXPERTS)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    untied = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    tensors = {name: ("BF16", list(tensor.shape)) for name, tensor in revert_weight_conversion(model, untied).items()}
    return json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}, tensors


@pytest.mark.slow
def test_no_architecture_draws_a_finding_about_its_names_or_shapes():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    found = {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            with warnings.catch_warnings(action="ignore"):
                saved = as_saved(model_type)
        except Exception:  # some cannot be built from their own defaults
            continue
        context = StructureContext(from_headers(*saved), [])
        checks = (check for question in QUESTIONS for check in question.CHECKS)
        findings = (result for check in checks for result in check(context) if isinstance(result, Finding))
        found[model_type] = [finding.message for finding in findings if finding.rule != "missing-mtp"]
    assert len(found) > 0.8 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert {model_type: messages for model_type, messages in found.items() if messages} == {}
