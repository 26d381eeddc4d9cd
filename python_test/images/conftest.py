import jax
import pytest

from images.seeing import write_base


@pytest.fixture(scope="module")
def one_device():
    """Programs for one device compile in the least time."""
    devices = jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: devices)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("seeing") / "base")
