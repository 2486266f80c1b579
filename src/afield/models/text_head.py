"""A linear head from texts, by the text tower of SigLIP (Zhai et al., 2023)."""

from collections.abc import Sequence

import torch

from afield.errors import AfieldError, first_line, import_extra, listing
from afield.heads import Head
from afield.models.architectures.from_transformers import plain_config
from afield.models.repository import Repository
from afield.models.weight_files import under_prefix

_TEXTS_PER_BATCH = 32


def text_head(location: str, texts: Sequence[str]) -> Head:
    """The head that gives SigLIP's logit for each text, from an image's feature of unit length."""
    purpose = "A zero-shot model"
    transformers = import_extra("transformers", purpose, "transformers")
    import_extra("sentencepiece", purpose, "transformers")
    repository = Repository(location)
    config = repository.read_json("config.json") or {}
    if config.get("model_type") != "siglip":
        raise AfieldError(
            f"{location} is no SigLIP model with a text tower, in the format of transformers. "
            "Leave out --backbone, or name one such as google/siglip-base-patch16-384."
        )
    # The default ids of these tokens are outside the vocabulary, and transformers warns of that.
    unused = {"bos_token_id": None, "eos_token_id": None}
    own = transformers.SiglipTextConfig(**plain_config(config.get("text_config", {})) | unused)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location, config=own, trust_remote_code=False
        )
    except (OSError, TypeError, ValueError) as error:
        raise AfieldError(
            f"Cannot load the tokenizer of {location}: {first_line(error)}"
        ) from error
    # SigLIP was trained on lower case, padded to the full length, and reads the last position.
    length = own.max_position_embeddings
    tokens = tokenizer([x.lower() for x in texts], padding="max_length", max_length=length)
    rows = dict(zip(texts, map(tuple, tokens["input_ids"]), strict=True))
    if long := [f"'{text}'" for text, row in rows.items() if len(row) > length]:
        raise AfieldError(f"{location} reads at most {length} tokens. Shorten {listing(long, 3)}.")
    if foreign := [f"'{text}'" for text, row in rows.items() if tokenizer.unk_token_id in row]:
        raise AfieldError(
            f"{location} cannot read all the characters of {listing(foreign, 3)}. Describe the "
            "class in English, as CLASS=DESCRIPTION."
        )
    seen: dict[tuple[int, ...], str] = {}
    for text in texts:
        if rows[text] in seen:
            raise AfieldError(
                f"'{seen[rows[text]]}' and '{text}' are the same to {location}, which ignores case "
                "and punctuation. Describe the classes in words, as CLASS=DESCRIPTION."
            )
        seen[rows[text]] = text

    weights = repository.read_weights()
    tower = transformers.SiglipTextModel(own).eval()
    try:
        getattr(tower, "text_model", tower).load_state_dict(under_prefix(weights, "text_model."))
    except RuntimeError as error:
        raise AfieldError(f"The weights of {location} lack parts of the text tower.") from error
    with torch.no_grad():
        batches = torch.tensor(tokens["input_ids"]).split(_TEXTS_PER_BATCH)
        embedded = torch.cat([tower(input_ids=batch).pooler_output for batch in batches])
    weight = weights["logit_scale"].float().exp() * torch.nn.functional.normalize(embedded)
    return Head(weight.numpy(), weights["logit_bias"].float().repeat(len(texts)).numpy())
