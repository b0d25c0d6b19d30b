"""The methods of a workspace that deal in models and files."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from outboard._src.models import tensor_files
from outboard._src.models.model import Model
from outboard._src.models.onnx_file import OnnxFile
from outboard._src.models.remote import RemoteModels
from outboard._src.tracing.trace import current_trace
from outboard._src.transport import outcomes
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import wire
from outboard_protocol.disk import PathLike, as_path
from outboard_protocol.errors import InvalidArgumentError, TracingError, quoted
from outboard_protocol.limits import check_model_name

if TYPE_CHECKING:
    from outboard._src.workspace import Workspace


class ModelMethods:
    _remote: RemoteWorkspace

    def load_onnx(self, path: PathLike, name: str | None = None, *, replace: bool = False) -> Model:
        """Upload a model. Its weights become blobs under "NAME/"; the default is the file's stem.

        If the same file is loaded under that name already, this opens it, with the weights that it
        has now. Another model of that name is an error, unless `replace` discards it.
        """
        remote, file = self._untraced("load_onnx"), OnnxFile(as_path(path))
        name = check_model_name(file.path.stem if name is None else name)
        if replace or name not in remote.names():
            with outcomes.Reporting():
                remote.load(name, file, replace)
                return self.model(name)
        if not file.is_source_of(remote.get(name).description):
            raise InvalidArgumentError(
                f"the workspace has a model {quoted(name)} from another file than {file.path}; "
                "give this one another name, or pass replace=True to discard that one's weights"
            )
        return self.model(name)

    def model(self, name: str) -> Model:
        """Open a model that any client has loaded."""
        return Model(cast("Workspace", self), RemoteModels(self._remote), name)

    def models(self) -> list[str]:
        """The names of the loaded models."""
        return RemoteModels(self._remote).names()

    def delete_model(self, name: str) -> None:
        """Delete a model with its blobs."""
        self._untraced("delete_model").delete(name)

    def feed_file(self, path: PathLike, *, prefix: str = "") -> list[str]:
        """Feed all the tensors of a .safetensors, .npz or .npy file, or none. Gives their names.

        Each blob is named `prefix` and then the tensor's name, which for .npy is the file's stem.
        """
        remote, path = self._untraced("feed_file"), as_path(path)
        arrays = {prefix + name: wire.as_array(x) for name, x in tensor_files.read(path).items()}
        remote.feed(arrays, path.name)
        return list(arrays)

    def export_blobs(
        self, path: PathLike, names: Iterable[str] | None = None, *, prefix: str = ""
    ) -> list[str]:
        """Write blobs, as they are at one moment, to a .safetensors, .npz or .npy file.

        The default is all whose names start with `prefix`, which the file leaves out of its names.
        """
        remote, path = self._untraced("export_blobs"), as_path(path)
        tensor_files.check_suffix(path)
        if names is None:
            names = [name for name in self._remote.blobs() if name.startswith(prefix)]
            if prefix and not names:
                raise InvalidArgumentError(f"no blob's name starts with {quoted(prefix)}")
        arrays = remote.fetch([names] if isinstance(names, str) else list(names), path.name)
        renamed = {name.removeprefix(prefix): array for name, array in arrays.items()}
        if len(renamed) < len(arrays):
            raise InvalidArgumentError(f"without {quoted(prefix)}, two blobs have the same name")
        tensor_files.write(path, renamed)
        return list(arrays)

    def _untraced(self, method: str) -> RemoteModels:
        if (trace := current_trace()) and trace.remote.is_same(self._remote):
            raise TracingError(
                f"inside a function, ws.{method} would happen only once, while tracing; "
                "use it outside"
            )
        return RemoteModels(self._remote)
