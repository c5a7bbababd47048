"""OWL's own text encoder, from transformers' modules. OWLv2's computes the same.

Shapes: N texts, L tokens, D width.
"""

from collections.abc import Sequence

import torch
from torch import nn

from mmcdet.text.encoders import TextEncoder, TokenIds, Tokens
from mmcdet.text.owl_files import OwlFiles
from mmcdet.text.pretrained import sized_by_weights

KEY_STARTS = {"text_model.encoder.": "", "text_model.": "", "text_projection.": "projection."}


class OwlEncoder(TextEncoder):
    """Every state goes through the final projection. A name's vector is the end token's."""

    kind = "owl"

    def __init__(
        self, model: str, prompts: Sequence[str], max_tokens: int, cache: bool = False
    ) -> None:
        from transformers import CLIPTokenizer
        from transformers.models.owlvit import modeling_owlvit as owlvit

        super().__init__(prompts, max_tokens, cache)
        files = OwlFiles.of(model)
        config, self.width = files.config.text_config, files.config.projection_dim
        config._attn_implementation = "sdpa"
        with sized_by_weights(files.folder):
            self.embeddings = owlvit.OwlViTTextEmbeddings(config)
            self.layers = owlvit.OwlViTEncoder(config).layers
            self.final_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
            self.projection = nn.Linear(config.hidden_size, self.width, bias=False)
        self.load_state_dict(files.weights(KEY_STARTS), assign=True)
        self.embeddings.position_ids = torch.arange(config.max_position_embeddings)[None]
        self.max_words = min(self.max_words, config.max_position_embeddings - 2)

        tokenizer = CLIPTokenizer.from_pretrained(files.folder, local_files_only=True)
        self.start_id, self.end_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        self.mask_id = self.tokenize("#")[0]
        self._articles = {self.tokenize(word) for word in ("a", "an")}

    def tokenize(self, text: str) -> TokenIds:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _encode_prompted(
        self, before: TokenIds, name_ids: Sequence[TokenIds], after: TokenIds
    ) -> torch.Tensor:
        if before[-1:] in self._articles:  # not "a photo of a a red umbrella"
            name_ids = [
                ids[1:] if ids[1:] and ids[:1] in self._articles else ids for ids in name_ids
            ]
        return super()._encode_prompted(before, name_ids, after)

    def _states(self, ids: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
        states = self.embeddings(ids)
        for layer in self.layers:
            states = layer(states, None, is_causal=True)  # so padding reaches no token
        return self.projection(self.final_layer_norm(states))

    def _pool(self, tokens: Tokens, name_spans: torch.Tensor) -> torch.Tensor:
        return tokens.last
