"""A SentencePiece model, with the ids of the sentencepiece package.

That package never finds a control token in a text. A chat template spells them, so here they are found, as
transformers finds them: the text after one gets no space of its own, unless tokenizer_config.json says `legacy`.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from lorakeet.loading.config import read_json
from lorakeet.scheduler.text.added_tokens import AddedTokens
from lorakeet.scheduler.text.formats import building
from lorakeet.scheduler.text.formats.building import SPACE_MARK, LoadedTokenizer
from lorakeet.scheduler.text.formats.settings import read_settings

# The package's generated classes have no types.
SCHEMA: Any = sentencepiece_model_pb2
Piece = SCHEMA.ModelProto.SentencePiece

MAX_ADDED_ID = 1 << 20
MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")
EXTRA_SPACES = r"\A +| +\z|(?<= ) +"
NEVER_CHOSEN = -1e6  # a score


def load(file: Path) -> LoadedTokenizer:
    model = _parse(file)
    settings = read_settings(file.parent)
    config = read_json(file.parent / "tokenizer_config.json")
    special_tokens = _own_special_tokens(model) | settings.special_tokens()
    template = settings.chat_template()
    if config.get("add_prefix_space") is False:
        model.normalizer_spec.add_dummy_prefix = False

    added_tokens = _add_pieces(model, settings.added_tokens())
    _make_control_pieces(model, special_tokens.values())
    added_tokens = _control_tokens(model) | _markup_tokens(model, template or "") | added_tokens
    backend = tokenizers.Tokenizer(_word_model(model))
    backend.normalizer = _normalizer(model)
    backend.pre_tokenizer = _pre_tokenizer(model, is_legacy=bool(config.get("legacy")))
    backend.decoder = building.space_mark_decoder(model.normalizer_spec.add_dummy_prefix)
    backend.add_tokens(list(added_tokens.values()))

    first = special_tokens.get("bos_token") if config.get("add_bos_token", True) else None
    last = special_tokens.get("eos_token") if config.get("add_eos_token") else None
    building.surround_texts(backend, first, last)
    return LoadedTokenizer(backend, special_tokens, template, settings.tool_template())


def _parse(file: Path) -> Any:
    try:
        model = SCHEMA.ModelProto.FromString(file.read_bytes())
    except DecodeError as error:
        raise ValueError(f"{file.name} is damaged, or not a SentencePiece model") from error
    if not _pieces_of(model, Piece.UNKNOWN):
        raise ValueError(f"{file.name} is damaged, or not a SentencePiece model")
    if model.trainer_spec.treat_whitespace_as_suffix:
        raise ValueError(f"{file.name} sets treat_whitespace_as_suffix, which is not supported")
    if not model.normalizer_spec.escape_whitespaces:
        raise ValueError(f"{file.name} turns off escape_whitespaces, which is not supported")
    return model


def _pieces_of(model: Any, *types: int) -> list[str]:
    return [piece.piece for piece in model.pieces if piece.type in types]


def _own_special_tokens(model: Any) -> dict[str, str]:
    trainer = model.trainer_spec
    by_role = {"bos_token": trainer.bos_piece, "eos_token": trainer.eos_piece, "pad_token": trainer.pad_piece}
    control_pieces = _pieces_of(model, Piece.CONTROL)
    special_tokens = {role: piece for role, piece in by_role.items() if piece in control_pieces}
    special_tokens["unk_token"] = _pieces_of(model, Piece.UNKNOWN)[0]
    return special_tokens


def _make_control_pieces(model: Any, spellings: Collection[str]) -> None:
    """The files beside a model may give an ordinary piece a role, such as ending a reply."""
    for piece in model.pieces:
        if piece.piece in spellings and piece.type != Piece.UNKNOWN:
            piece.type = Piece.CONTROL


def _control_tokens(model: Any) -> dict[int, AddedToken]:
    tokens = {}
    for id_, piece in enumerate(model.pieces):
        if piece.type in (Piece.CONTROL, Piece.UNKNOWN):
            tokens[id_] = AddedToken(piece.piece, special=True, normalized=False)
    return tokens


def _markup_tokens(model: Any, template: str) -> dict[int, AddedToken]:
    """Only added tokens can be kept out of a user's message, so the pieces that structure a chat must be such."""
    tokens = {}
    for id_, piece in enumerate(model.pieces):
        if piece.type == Piece.USER_DEFINED and piece.piece.startswith(("<", "[")) and piece.piece in template:
            tokens[id_] = AddedToken(piece.piece, special=False, normalized=False)
    return tokens


def _add_pieces(model: Any, added_tokens: AddedTokens) -> dict[int, AddedToken]:
    """Gives the model the tokens that the files beside it add or rename, and returns those to look for in a text."""
    tokens = {}
    for id_, token in added_tokens.items():
        if not 0 <= id_ <= MAX_ADDED_ID:
            raise ValueError(f"it adds a token with the id {id_}, outside 0 to {MAX_ADDED_ID}")
        while len(model.pieces) <= id_:
            model.pieces.add(piece=f"[PAD{len(model.pieces)}]", type=Piece.UNUSED)
        piece = model.pieces[id_]
        piece.piece = token["content"]
        is_special = bool(token.get("special"))
        if is_special or piece.type != Piece.USER_DEFINED:
            flags = {flag: token[flag] for flag in MATCHING_FLAGS if flag in token}
            tokens[id_] = AddedToken(piece.piece, special=is_special, normalized=False, **flags)
        if is_special and piece.type != Piece.UNKNOWN:
            piece.type = Piece.CONTROL
    return tokens


def _word_model(model: Any) -> tokenizers.models.Model:
    ids = building.number_tokens([piece.piece for piece in model.pieces])
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type in (Piece.NORMAL, Piece.USER_DEFINED)}
    unknown = _pieces_of(model, Piece.UNKNOWN)[0]
    byte_fallback = model.trainer_spec.byte_fallback

    kind = SCHEMA.TrainerSpec.ModelType.Name(model.trainer_spec.model_type)
    if kind == "UNIGRAM":
        scored = [(piece, scores.get(piece, NEVER_CHOSEN)) for piece in ids]
        return tokenizers.models.Unigram(scored, ids[unknown], byte_fallback)
    if kind != "BPE":
        raise ValueError(f"its SentencePiece model is of the type {kind}; supported: BPE, UNIGRAM")
    return tokenizers.models.BPE(
        ids,
        building.merges_by_score(scores),
        unk_token=unknown,
        fuse_unk=True,
        byte_fallback=byte_fallback,
        ignore_merges=bool(_pieces_of(model, Piece.USER_DEFINED)),  # No merges lead to those.
    )


def _normalizer(model: Any) -> normalizers.Normalizer:
    rules = model.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(EXTRA_SPACES), ""))
    if rules.add_dummy_prefix and _may_delete_characters(model):
        steps.append(normalizers.Prepend(SPACE_MARK))
    steps.append(normalizers.Replace(" ", SPACE_MARK))
    return normalizers.Sequence(steps)


def _may_delete_characters(model: Any) -> bool:
    """Once a text's first character is deleted, a pre-tokenizer cannot tell that the rest starts the text."""
    rules = model.normalizer_spec
    return bool(rules.precompiled_charsmap or rules.remove_extra_whitespaces)


def _pre_tokenizer(model: Any, is_legacy: bool) -> pre_tokenizers.PreTokenizer:
    steps: list[pre_tokenizers.PreTokenizer] = []
    if model.normalizer_spec.add_dummy_prefix and not _may_delete_characters(model):
        steps += building.space_adders("first", where_missing="always" if is_legacy else "never")

    user_pieces = _pieces_of(model, Piece.USER_DEFINED)
    if user_pieces:
        steps.append(building.split_at(building.any_of(user_pieces)))
        # Each word is now looked up whole, so one that spells a reserved piece is cut in two.
        reserved = _pieces_of(model, Piece.CONTROL, Piece.UNKNOWN, Piece.BYTE, Piece.UNUSED)
        steps.append(building.split_at(rf"\A(?={building.any_of(reserved)}\z)."))
    return pre_tokenizers.Sequence(steps)
