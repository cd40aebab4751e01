"""Encoded bytes are described by their size and hash."""

import base64
import hashlib

import pytest

from turnspan._model.values import describe_base64


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("size", [254, 255, 256])
@pytest.mark.parametrize("is_padded", [True, False])
def test_either_base64_alphabet_is_read_without_a_warning(encode, size, is_padded):
    data = bytes(range(size))
    encoded = encode(data).decode()

    described = describe_base64(encoded if is_padded else encoded.rstrip("="))

    assert described == {"size": size, "sha256": hashlib.sha256(data).hexdigest()}
