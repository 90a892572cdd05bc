"""A model on the Hugging Face hub, at one commit, by way of the hub's own cache."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from headway.checkpoint.source import Source, SourceError, module_settings


class Hub(Source):
    """One request finds the commit and its files. After it, only what the cache lacks is asked."""

    def __init__(self, name: str, quiet: bool) -> None:
        self.name = self.given = name
        self.repository, _, revision = name.partition("@")
        self.revision = revision or constants.DEFAULT_REVISION
        self._bar: Any = partial(tqdm, disable=True) if quiet else None
        self._failure: Exception | None = None
        self._sizes: dict[str, int | None] = {}
        try:
            listing = hub.HfApi().model_info(
                self.repository,
                revision=self.revision,
                files_metadata=True,
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
            )
            self._sizes = {file.rfilename: file.size for file in listing.siblings or ()}
            self.commit, self.names = str(listing.sha), set(self._sizes)
        except errors.HFValidationError as error:
            raise self._explain(error) from None
        except Exception as error:  # the client lets through whatever its HTTP library raises
            if not (config := self._cached("config.json", self.revision)):
                raise self._explain(error) from None
            self.commit, self._failure = config.parent.name, error
            self.names = {path.name for path in config.parent.iterdir() if path.exists()}
            self.names |= module_settings(config.parent)
        self.location = f"{self.repository}@{self.commit}"

    def size_to_fetch(self, name: str) -> int | None:
        return 0 if self._cached(name, self.commit) else self._sizes.get(name)

    def lacks(self, name: str) -> SourceError:
        return self._explain(self._failure, name) if self._failure else super().lacks(name)

    def _cached(self, name: str, revision: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.repository, name, revision=revision)
        return Path(path) if isinstance(path, str) else None

    def _fetch(self, name: str) -> Path:
        try:
            path = self._cached(name, self.commit) or Path(
                hub.hf_hub_download(
                    self.repository, name, revision=self.commit, tqdm_class=self._bar
                )
            )
        except Exception as error:
            raise self._explain(error, name) from None
        if name.endswith((".safetensors", ".bin")):
            self._remember_commit()
        return path

    def _remember_commit(self) -> None:
        """A download by commit does not tell the cache what the revision's name stands for.

        This waits for the weights, so that a look at a newer commit leaves the older one usable.
        """
        folder = repo_folder_name(repo_id=self.repository, repo_type="model")
        ref = Path(constants.HF_HUB_CACHE, folder, "refs", self.revision)
        with suppress(OSError):  # the cache may be read-only
            if self.revision != self.commit and not (
                ref.exists() and ref.read_text() == self.commit
            ):
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.commit)

    def _explain(self, error: Exception, file: str | None = None) -> SourceError:
        status = getattr(getattr(error, "response", None), "status_code", None)
        absent = f"There is no model folder at {self.name}, and"
        if isinstance(error, errors.GatedRepoError):
            return SourceError(
                f"{self.repository} is gated. Ask for access on its page on the hub, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return SourceError(f"{self.repository} has no revision {self.revision!r} on the hub.")
        if not file and (status in (401, 403, 404) or isinstance(error, errors.HFValidationError)):
            return SourceError(
                f"{absent} the hub offers no model of that name. Check the spelling. "
                "For a private model, run `hf auth login` or set HF_TOKEN."
            )
        what = f"{file} of {self.name} is" if file else f"{absent} it is"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return SourceError(f"{what} not in the cache. To download it, unset HF_HUB_OFFLINE.")
        reason = f"status {status}" if status else str(error).partition("\n")[0]
        return SourceError(
            f"{what} not in the cache, and downloading it failed ({reason:.200}). Try again."
        )
