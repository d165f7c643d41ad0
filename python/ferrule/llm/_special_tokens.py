"""The added and special tokens that a checkpoint's files name, merged as transformers merges them.

A token here is the keyword arguments of `tokenizers.AddedToken`.
"""

from typing import Any

from ferrule.llm._files import Files

Token = dict[str, Any]

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FIELDS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"
_EXTRA, _OLD_EXTRA = "extra_special_tokens", "additional_special_tokens"


class SpecialTokens:
    """Reads the tokens. `config` is tokenizer_config.json, and `saved` tokenizer.json's added ones.

    Attributes:
        named: The tokens with a role, such as "eos_token". A chat template sees these.
        extra: The special tokens without a role.
    """

    def __init__(
        self, files: Files, config: dict[str, Any], saved: list[Token], defaults: dict[str, Any]
    ) -> None:
        extra = config.get(_EXTRA) or config.get(_OLD_EXTRA, config.get(_EXTRA))
        custom = {
            role: token
            for role, token in config.items()
            if role.endswith("_token") and role not in _ROLES and isinstance(token, str)
        }
        if isinstance(extra, dict):
            custom, extra = custom | extra, None
        roles = {key: value for key, value in config.items() if key not in custom}

        if "added_tokens_decoder" in config:
            added = {int(id_): token for id_, token in config["added_tokens_decoder"].items()}
        else:
            # Only this older layout has a use for the two other files, and then they win.
            older = files.json("special_tokens_map.json")
            roles |= {
                role: token | {"special": True} if isinstance(token, dict) else token
                for role, token in older.items()
            }
            if isinstance(older.get(_EXTRA), dict):
                custom, extra = custom | older[_EXTRA], None
            elif _EXTRA in older:
                extra = [*(extra or ()), *(older[_EXTRA] or ())]
            # transformers overlooks here a token that tokenizer_config.json gives as an object.
            stated = [roles[r] for r in _ROLES if r in older or isinstance(roles.get(r), str)]
            special = {_token(token)["content"] for token in (*stated, *(extra or ())) if token}
            added = {
                id_: {
                    "content": text,
                    "special": text in special,
                    "normalized": text not in special,
                }
                for text, id_ in files.json("added_tokens.json").items()
            }
            added |= {token["id"]: token for token in saved}

        if extra is None:
            extra = roles.get(_OLD_EXTRA)
        roles = dict.fromkeys(_ROLES) | defaults | roles | custom
        self.named = {
            role: _token(token)
            for role, token in roles.items()
            if token is not None and (role in (*_ROLES, *custom) or _is_other_role(role, token))
        }
        self.extra = [_token(token) for token in extra or ()]
        self._added = [_token(added[id_]) for id_ in sorted(added)]

    def to_add(self, present: list[Token]) -> list[Token]:
        """The tokens to add, in the order that gives their ids, after the tokens `present`."""
        tokens = list(self._added)
        known = {token["content"] for token in (*present, *tokens)}
        for token in *self.named.values(), *self.extra:
            if token["content"] not in known and token not in tokens:
                tokens.append(token)
        named = {token["content"] for token in self.named.values()}
        return [t | {"special": True} if t["content"] in named else t for t in tokens]


def _is_other_role(key: str, value: object) -> bool:
    """Tells a token such as eot_token from a setting such as add_bos_token."""
    return key.endswith("_token") and isinstance(value, str | dict)


def _token(saved: str | Token) -> Token:
    if isinstance(saved, str):
        return {"content": saved, "special": True}
    if not isinstance(saved, dict) or not isinstance(saved.get("content"), str):
        raise ValueError(f"the token {saved!r:.60} is neither text nor an object with content")
    return {field: saved[field] for field in _FIELDS if field in saved}
