"""Text encoders behind one interface: BERT and CLIP here, and OWL's in its own file.

Shapes: N texts, L tokens, D width.
"""

import functools
import itertools
import logging
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import nn
from tqdm import tqdm

from mmcdet.text.names import normalize_name
from mmcdet.text.pretrained import load_bert, load_clip
from mmcdet.utils.devices import send
from mmcdet.utils.errors import UserError

logger = logging.getLogger(__name__)

TokenIds = tuple[int, ...]  # without the start and end tokens

CACHED_TEXTS = 20_000
CACHE_BATCH = 4
NAME_BATCH = 256
PHRASE_TOKENS = {"cpu": 512, "gpu": 8192}  # in a batch of phrases, without their prompts
PHRASES_PER_ROW = 16
MANY_PHRASES = 200


@dataclass
class Tokens:
    """Encoded texts, each laid out as start token, words, end token, padding."""

    states: torch.Tensor  # (N, L, D), zero in the padding
    lengths: torch.Tensor  # (N,), counting the start and end tokens

    @property
    def is_token(self) -> torch.Tensor:
        """(N, L), False in the padding."""
        return (
            torch.arange(self.states.shape[1], device=self.lengths.device) < self.lengths[:, None]
        )

    @property
    def is_word(self) -> torch.Tensor:
        """(N, L), False in the padding and at the start and end tokens."""
        positions = torch.arange(self.states.shape[1], device=self.lengths.device)
        return (positions > 0) & (positions < self.lengths[:, None] - 1)

    @property
    def last(self) -> torch.Tensor:
        """(N, D) the end token's state."""
        return self.states.take_along_dim(self.lengths[:, None, None] - 1, dim=1)[:, 0]


class TextEncoder(nn.Module, ABC):
    kind: str  # as TEXT.ENCODER names it
    width: int
    start_id: int
    end_id: int
    mask_id: int

    def __init__(self, prompts: Sequence[str], max_tokens: int, cache: bool) -> None:
        super().__init__()
        if not prompts or any(str(prompt).count("{}") != 1 for prompt in prompts):
            raise UserError(f'Each of TEXT.PROMPTS needs one {{}}, as in "a {{}}". Got {prompts}.')
        self.prompts = list(prompts)
        self.max_words = max_tokens - 2
        self._cache: OrderedDict[TokenIds, torch.Tensor] | None = OrderedDict() if cache else None

    @abstractmethod
    def tokenize(self, text: str) -> TokenIds:
        """The spelling of a special token in `text` is ordinary text."""

    @abstractmethod
    def _states(self, ids: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
        """(N, L), (N, L) -> (N, L, D)"""

    @abstractmethod
    def _pool(self, tokens: Tokens, name_spans: torch.Tensor) -> torch.Tensor:
        """(N, D) for prompts whose names lie at the half-open token spans (N, 2)."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def fingerprint(self) -> torch.Tensor:
        """(D,) Tells encoders apart by what they compute, wherever their files lie."""
        states = self.encode_for_matching([self.tokenize("two dogs under an umbrella")]).states
        return F.normalize(states[0].mean(dim=0), dim=0).cpu()

    def encode_for_matching(self, texts: Sequence[TokenIds]) -> Tokens:
        """In the space that regions are compared in. The teacher reads `encode`'s."""
        return self.encode(texts)

    def encode_captions(self, captions: Sequence[str]) -> Tokens:
        return self.encode_for_matching(
            [self.tokenize(caption)[: self.max_words] for caption in captions]
        )

    def mask(self, caption: str, spans: Sequence[tuple[int, int]]) -> tuple[TokenIds, int]:
        """Replace each character span by one mask token. Also gives the first one's position.

        This comes before the encoder: masking its output would leave the word in its context.
        """
        bounds = [0, *itertools.chain.from_iterable(spans), len(caption)]
        pieces = [self.tokenize(caption[a:b]) for a, b in itertools.batched(bounds, 2)]
        ids = pieces[0] + tuple(i for piece in pieces[1:] for i in (self.mask_id, *piece))
        # A long caption is cut around the mask, so that the mask is never what is lost.
        start = max(0, min(len(pieces[0]) - self.max_words // 2, len(ids) - self.max_words))
        return ids[start : start + self.max_words], len(pieces[0]) - start + 1

    def encode_names(self, names: Sequence[str]) -> torch.Tensor:
        """(N, D) unit vectors. Class names and concepts both come through here."""
        vectors = [torch.zeros(0, self.width, device=self.device)]
        for batch in itertools.batched(map(normalize_name, names), NAME_BATCH):
            vectors.append(
                self._over_prompts(list(map(self.tokenize, batch)), self._encode_prompted)
            )
        return torch.cat(vectors)

    @torch.no_grad()
    def encode_phrases(self, phrases: Sequence[str]) -> torch.Tensor:
        """(N, D) unit vectors of what a user asks for, as it is spelt. Batches have no padding."""
        if len(phrases) >= MANY_PHRASES:
            logger.info("Encoding %s new names.", f"{len(phrases):,}")
        ids = list(map(self.tokenize, phrases))
        order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
        most_tokens = PHRASE_TOKENS["cpu" if self.device.type == "cpu" else "gpu"]
        vectors = torch.zeros(len(ids), self.width, device=self.device)
        with tqdm(total=len(ids), unit="name", leave=False, disable=None, delay=1) as progress:
            for length, rows in itertools.groupby(order, lambda row: len(ids[row])):
                for batch in itertools.batched(rows, max(most_tokens // (length + 2), 1)):
                    own = self._over_prompts(
                        [ids[row] for row in batch], self._encode_of_one_length
                    )
                    vectors.index_copy_(0, send(batch, self.device), own)
                    progress.update(len(batch))
        return vectors

    def _over_prompts(
        self,
        name_ids: Sequence[TokenIds],
        encode: Callable[[TokenIds, Sequence[TokenIds], TokenIds], torch.Tensor],
    ) -> torch.Tensor:
        prompted = []
        for prompt in self.prompts:
            before, after = map(self.tokenize, prompt.split("{}"))
            room = max(self.max_words - len(before) - len(after), 1)
            prompted.append(encode(before, [ids[:room] for ids in name_ids], after))
        return F.normalize(sum(prompted[1:], prompted[0]), dim=-1)

    def _encode_of_one_length(
        self, before: TokenIds, name_ids: Sequence[TokenIds], after: TokenIds
    ) -> torch.Tensor:
        """`_encode_prompted`, for an encoder that has a quicker way."""
        return self._encode_prompted(before, name_ids, after)

    def _encode_prompted(
        self, before: TokenIds, name_ids: Sequence[TokenIds], after: TokenIds
    ) -> torch.Tensor:
        tokens = self.encode_for_matching([before + ids + after for ids in name_ids])
        spans = [(len(before) + 1, len(before) + 1 + len(ids)) for ids in name_ids]
        return F.normalize(self._pool(tokens, send(spans, self.device)), dim=-1)

    def encode(self, texts: Sequence[TokenIds]) -> Tokens:
        if self._cache is None:
            return self._encode_batch(texts)
        # Batches of one length and size give a text the same bits whatever it is batched with, so
        # a resumed run, whose cache starts empty, continues exactly.
        missing = sorted({ids for ids in texts if ids not in self._cache}, key=len)
        for _, same_length in itertools.groupby(missing, key=len):
            for batch in itertools.batched(same_length, CACHE_BATCH):
                filled = self._encode_batch((batch * CACHE_BATCH)[:CACHE_BATCH])
                self._cache.update(zip(batch, filled.states, strict=False))
        for ids in texts:
            self._cache.move_to_end(ids)
        states = nn.utils.rnn.pad_sequence([self._cache[ids] for ids in texts], batch_first=True)
        while len(self._cache) > CACHED_TEXTS:
            self._cache.popitem(last=False)
        return Tokens(states, send([len(ids) + 2 for ids in texts], self.device))

    def _encode_batch(
        self, texts: Sequence[TokenIds], embedding: nn.Module | None = None
    ) -> Tokens:
        longest = max(map(len, texts))
        rows = [(self.start_id, *ids, self.end_id) + (0,) * (longest - len(ids)) for ids in texts]
        ids = send(rows, self.device)
        lengths = send([len(text) + 2 for text in texts], self.device)
        is_token = torch.arange(longest + 2, device=self.device) < lengths[:, None]
        states = self._states(ids, is_token) if embedding is None else embedding(ids)
        return Tokens(states.float() * is_token[..., None], lengths)


class BertEncoder(TextEncoder):
    """A name's vector is the mean over its own word pieces."""

    kind = "bert"

    def __init__(
        self, model: str, states: str, prompts: Sequence[str], max_tokens: int, cache: bool = False
    ) -> None:
        super().__init__(prompts, max_tokens, cache)
        tokenizer, bert = load_bert(model)
        self.start_id, self.end_id = tokenizer.cls_token_id, tokenizer.sep_token_id
        self.mask_id = tokenizer.mask_token_id
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.encode_special_tokens = True
        self.width = bert.config.hidden_size
        self.states = states
        self.network = bert.get_input_embeddings() if states == "static" else bert

    def tokenize(self, text: str) -> TokenIds:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_for_matching(self, texts: Sequence[TokenIds]) -> Tokens:
        if self.states == "mixed":
            return self._encode_batch(texts, self.network.get_input_embeddings())
        return self.encode(texts)

    def _states(self, ids: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
        if self.states == "static":
            return self.network(ids)
        # Given the mask in its final shape, transformers does not read it back from the device.
        mask = is_token[:, None, None].expand(-1, -1, ids.shape[1], -1)
        return self.network(input_ids=ids, attention_mask=mask).last_hidden_state

    def _pool(self, tokens: Tokens, name_spans: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.states.shape[1], device=self.device)
        in_name = (positions >= name_spans[:, :1]) & (positions < name_spans[:, 1:])
        return (tokens.states * in_name[..., None]).sum(dim=1)  # the caller normalises


class ClipEncoder(TextEncoder):
    """Every state goes through CLIP's final projection. A name's vector is the end token's."""

    kind = "clip"

    def __init__(
        self, model: str, prompts: Sequence[str], max_tokens: int, cache: bool = False
    ) -> None:
        import open_clip

        super().__init__(prompts, max_tokens, cache)
        self.network = load_clip(model)
        self._tokenizer = open_clip.SimpleTokenizer()
        self.start_id, self.end_id = self._tokenizer.sot_token_id, self._tokenizer.eot_token_id
        (self.mask_id,) = self._tokenizer.encode("#")
        self.width = self.network.text_projection.shape[1]
        self.max_words = min(self.max_words, self.network.context_length - 2)

    def tokenize(self, text: str) -> TokenIds:
        special = (self.start_id, self.end_id)
        return tuple(i for i in self._tokenizer.encode(text) if i not in special)

    def _states(self, ids: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
        # Attention is causal, so padding reaches no token and CLIP's 77 positions are not needed.
        clip, length = self.network, ids.shape[1]
        states = clip.token_embedding(ids) + clip.positional_embedding[:length]
        states = clip.transformer(states, attn_mask=clip.attn_mask[:length, :length])
        return clip.ln_final(states) @ clip.text_projection

    def _pool(self, tokens: Tokens, name_spans: torch.Tensor) -> torch.Tensor:
        return tokens.last

    def _encode_of_one_length(
        self, before: TokenIds, name_ids: Sequence[TokenIds], after: TokenIds
    ) -> torch.Tensor:
        """Attention is causal, so a prompt's start is the same for every name, and is run once.

        A row has that start and then several names' endings, which see it but not each other.
        """
        clip, start = self.network, (self.start_id, *before)
        endings = [(*ids, *after, self.end_id) for ids in name_ids]
        count, length = min(len(endings), PHRASES_PER_ROW), len(endings[0])
        endings += endings[-1:] * (-len(endings) % count)
        rows = [sum(group, start) for group in itertools.batched(endings, count)]
        own = range(len(start), len(start) + length)
        positions = send([*range(len(start)), *[*own] * count], self.device)
        owners = send([-1] * len(start) + [n for n in range(count) for _ in own], self.device)
        is_seen = (positions[:, None] >= positions) & ((owners[:, None] == owners) | (owners < 0))
        states = (
            clip.token_embedding(send(rows, self.device)) + clip.positional_embedding[positions]
        )
        states = clip.transformer(states, attn_mask=is_seen.to(states.dtype).log())
        ends = states[:, own[-1] :: length].flatten(0, 1)[: len(name_ids)]
        return F.normalize((clip.ln_final(ends) @ clip.text_projection).float(), dim=-1)


def build_text_encoder(cfg: CfgNode, device: torch.device) -> TextEncoder:
    """A frozen encoder is loaded once, and keeps its caches from stage to stage."""
    text = cfg.TEXT
    if text.ENCODER != "bert" and text.STATES != "contextual":
        raise UserError(f"TEXT.STATES {text.STATES} is for BERT. Use contextual.")
    if text.TRAINABLE and text.CACHE:
        raise UserError("TEXT.CACHE needs a frozen encoder. Turn it or TEXT.TRAINABLE off.")
    settings = (text.ENCODER, text.MODEL, text.STATES, tuple(text.PROMPTS), text.MAX_TOKENS)
    load = _load if text.TRAINABLE else _load_once
    return load(*settings, text.CACHE, device).requires_grad_(text.TRAINABLE)


def _load(
    kind: str,
    model: str,
    states: str,
    prompts: Sequence[str],
    max_tokens: int,
    cache: bool,
    device: torch.device,
) -> TextEncoder:
    from mmcdet.text.owl_encoder import OwlEncoder

    try:
        encoder = (
            BertEncoder(model, states, prompts, max_tokens, cache)
            if kind == "bert"
            else (OwlEncoder if kind == "owl" else ClipEncoder)(model, prompts, max_tokens, cache)
        )
    except UserError:
        raise
    except Exception as error:  # the Hub's, safetensors' and the configs' share no other base
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"TEXT.MODEL: cannot load {model!r} as {kind}: {cause}"
            "\nGive a Hugging Face name that this machine can download, or a folder."
        ) from error
    return encoder.to(device).eval()


_load_once = functools.lru_cache(maxsize=1)(_load)
