"""Migration from format 2 (clipmini 0.3.0) to format 3."""

import re
from typing import Any

# Each is a pattern for the start of a parameter name, after `clip.`, and its replacement.
PARAMETER_RENAMES = {
    r"log_scale$": "logit_scale",
    r"refit\.(image|text)_map$": r"cca.\1_projection",
    r"refit\.(image|text)_centres$": r"cca.\1_centroids",
    r"refit\.terms$": "cca.ngram_embeddings",
    r"refit\.pair_terms$": "cca.bigram_ids",
    r"refit\.usual_hubness$": "cca.mean_hubness",
    r"refit\.": "cca.",
    r"(image|text)_tower\.position$": r"\1_tower.position_embedding",
    r"(image|text)_tower\.transformer\.cls$": r"\1_tower.transformer.cls_token",
    r"image_tower\.input\.": "image_tower.token_embedding.",
    r"text_tower\.words\.": "text_tower.token_embedding.",
    r"text_tower\.top\.": "text_tower.backbone.head.",
}


def upgrade_contents(contents: dict[str, Any]) -> None:
    architecture = contents["clipmini"]["model"]
    architecture["backbones"] = architecture.pop("encoders")
    architecture["custom_components"] = architecture.pop("own_parts", [])
    contents["clipmini"]["image_sketches"] = None

    def rename_parameter(name: str) -> str:
        if name.removeprefix("clip.").split(".")[0] not in architecture["custom_components"]:  # the user's own names
            for pattern, replacement in PARAMETER_RENAMES.items():
                name = re.sub(rf"^clip\.{pattern}", f"clip.{replacement}", name)
        return name

    contents["state_dict"] = {rename_parameter(name): tensor for name, tensor in contents["state_dict"].items()}
    for optimizer_state in contents.get("optimizer_states", []):
        for group in optimizer_state["param_groups"]:
            if "param_names" in group:
                group["param_names"] = list(map(rename_parameter, group["param_names"]))

    # Lightning stored the data module's state under the name of its class.
    for key, value in list(contents.items()):
        if isinstance(value, dict) and {"seed", "order"} <= value.keys():
            contents["clipmini_data"] = contents.pop(key)
    if contents.get("datamodule_hyper_parameters", {}).get("caption_template"):
        contents["datamodule_hyper_parameters"]["label_depth"] = 1  # labels were always the last directory name
        contents["datamodule_hyper_parameters"]["stratify"] = False
