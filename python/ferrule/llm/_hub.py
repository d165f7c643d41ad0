"""A model on the Hugging Face Hub, whose files are downloaded one by one as they are needed.

Importing the Hub's client takes 0.2 s, so a model that is read offline does without it.
"""

from fnmatch import fnmatchcase
from pathlib import Path

from ferrule.errors import CheckpointError
from ferrule.llm._files import Files, llm_extra, one_line


class HubFiles(Files):
    """The files of a repository's main branch, in the cache that transformers uses too.

    One request lists the files of one commit. If the Hub does not answer, the model is whatever
    the cache holds, which need not be the whole repository.
    """

    def __init__(self, name: str) -> None:
        with llm_extra():
            from huggingface_hub import constants

        self.name = name
        self._cache = Path(constants.HF_HUB_CACHE)
        self._listed: list[str] | None = None
        repository = self._cache / f"models--{name.replace('/', '--')}"
        main = repository / "refs/main"
        cached = main.read_text().strip() if main.is_file() else ""
        self._commit = cached
        if not constants.HF_HUB_OFFLINE:
            self._list(constants.HF_HUB_ETAG_TIMEOUT)
        elif not cached:
            raise CheckpointError(
                f"{name} is neither a folder nor in the Hub's cache, {self._cache}; "
                "check the name, or unset HF_HUB_OFFLINE to download it"
            )
        super().__init__(name, repository / "snapshots" / self._commit)
        if self._commit != cached and self.has("config.json"):
            # Only a download by the branch's name records the commit for later offline use.
            self._download("config.json", "main")

    def has(self, file: str) -> bool:
        return super().has(file) if self._listed is None else file in self._listed

    def matching(self, pattern: str) -> list[str]:
        if self._listed is None:
            return super().matching(pattern)
        return sorted(file for file in self._listed if fnmatchcase(file, pattern))

    def path(self, file: str) -> Path:
        if self.has(file) and not (self.folder / file).exists():
            self._download(file, self._commit)
        return super().path(file)

    def lacks(self, file: str, fix: str) -> CheckpointError:
        if self._listed is not None:
            return super().lacks(file, fix)
        return CheckpointError(
            f"the Hub's cache has no {file} for {self.name}, and the Hub is not reachable; "
            "load the model once with a connection and without HF_HUB_OFFLINE"
        )

    def _list(self, timeout: float) -> None:
        from huggingface_hub import model_info

        try:
            info = model_info(self.name, revision="main", timeout=timeout)
        except Exception as error:  # the type depends on the HTTP library of the client's version
            if not self._commit:
                raise self._failure(self.name, error) from error
        else:
            self._commit = str(info.sha)
            self._listed = [file.rfilename for file in info.siblings or ()]

    def _download(self, file: str, revision: str) -> None:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(self.name, file, revision=revision, cache_dir=self._cache)
        except Exception as error:
            raise self._failure(f"{file} of {self.name}", error) from error

    def _failure(self, what: str, error: Exception) -> CheckpointError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return CheckpointError(
                f"{self.name} is gated; ask for access on its page on the Hub, "
                "and then run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return CheckpointError(
                f"{self.name} is neither a folder nor a model on the Hub; check the name, "
                "and for a private model run `hf auth login` or set HF_TOKEN"
            )
        return CheckpointError(
            f"cannot download {what} from the Hub: {one_line(error)}; check the connection "
            f"and the space in {self._cache}, or give a folder that holds the model"
        )
