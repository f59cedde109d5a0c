import pytest

from sandyard import SandyardError
from sandyard.backends.ssh.options import SshOptions
from sandyard.model.validation import parse


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"host": "root@vps"}, "keys of their own"),
        ({"host": "vps:22"}, "keys of their own"),
        ({"host": "-oProxyCommand=x"}, "write a name"),
        ({"user": "a;b"}, "a user's name"),
        ({"host_key": "SHA256:abc"}, "not a fingerprint"),
        ({"host_key": ""}, "the whole public key"),
        ({"identity_file": "key"}, "starts with / or ~"),
        ({"folder": "a\nb"}, "printable"),
        ({"folder": "~other/x"}, "another account's home"),
        ({"keepalive": "1m"}, "to 15 seconds"),
    ],
)
def test_a_bad_key_of_the_config_is_named(keys, words):
    with pytest.raises(SandyardError, match=words):
        parse(SshOptions, {"host": "vps"} | keys)
