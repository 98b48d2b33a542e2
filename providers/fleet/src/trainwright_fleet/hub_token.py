"""The user's Hugging Face token, which goes to another machine only if `provider.send_hf_token` is set."""

from collections.abc import Iterable

from trainwright import Bundle, Check, ConfigError


def hub_token(is_wanted: bool) -> str | None:
    """Return the token to send, if one is wanted. Raises ConfigError if it is wanted and there is none."""
    if not is_wanted:
        return None
    from huggingface_hub import get_token

    if token := get_token():
        return token
    raise ConfigError("provider.send_hf_token is set, but there is no token: run `hf auth login`, or set HF_TOKEN")


def check_remote_access(bundles: Iterable[Bundle], *, sends_token: bool) -> list[Check]:
    """Return a failed check for each base model that another machine could not download."""
    checks = []
    for model in dict.fromkeys(bundle.model for bundle in bundles):
        if model.is_folder:
            problem = "another machine cannot read a folder of this one: use a Hugging Face id"
        elif not sends_token and _needs_token(model.name, model.revision):
            problem = "it is gated or private: set provider.send_hf_token = true, and use a read-only token"
        else:
            continue
        checks.append(Check(f"remote access to {model.name}", False, problem))
    return checks


def _needs_token(name: str, revision: str | None) -> bool:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), token=False)
    except (errors.GatedRepoError, errors.RepositoryNotFoundError):
        return True
    except Exception:  # Whether the hub can be reached from here says nothing about the other machine.
        return False
    return False
