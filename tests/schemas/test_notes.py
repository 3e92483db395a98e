import pytest

from statelog_schemas.proofs import merkle
from statelog_schemas.proofs.notes import BadProof, PublicKey, Signer
from statelog_schemas.proofs.seals import Seal

# The example in the signed-note specification, c2sp.org/signed-note.
EXAMPLE_KEY = "example.com/foo+530d903a+AekyeRrm56hApGFkyQR4ZCbV54Id2LKaANYcrnKv3U2k"
EXAMPLE_NOTE = (
    "This is an example message.\n\n— example.com/foo "
    "Uw2QOkn8srV1yJGh2VYRlL1Tnagv1YEq6TfXppzi2ONncAlTgK7Ztg1ERYNZXsYjOBH3mFXmRKuwHjG1Yu72IneyaQM=\n"
)
SIGNER = Signer("log.example/a", bytes(range(32)))
SEAL = Seal.sign(SIGNER, 7, merkle.leaf_hash(b"root"))


def test_the_specifications_example_opens():
    key = PublicKey.parse(EXAMPLE_KEY)
    assert key.open(EXAMPLE_NOTE) == "This is an example message.\n"
    assert str(key) == EXAMPLE_KEY


@pytest.mark.parametrize("text", ["", "a+b+c", EXAMPLE_KEY.replace("foo", "bar"), EXAMPLE_KEY[:-1]])
def test_a_damaged_key_is_refused(text):
    with pytest.raises(BadProof, match="not a public key"):
        PublicKey.parse(text)


def test_a_witness_may_add_its_signature():
    witness = Signer("witness.example", bytes(32))
    line = witness.sign(SIGNER.public.open(SEAL.text)).splitlines()[-1]
    assert Seal.open(f"{SEAL.text}{line}\n", SIGNER.public).root == SEAL.root


@pytest.mark.parametrize("saved", [SEAL.text.replace("\n", "\r\n"), SEAL.text.rstrip(), f"\n{SEAL.text}\n\n"])
def test_a_seal_survives_mail_and_editors(saved):
    assert Seal.open(saved, SIGNER.public).size == 7


@pytest.mark.parametrize(
    ("note", "why"),
    [
        (SEAL.text.replace("\n7\n", "\n8\n"), "changed after signing"),
        (Seal.sign(Signer("log.example/a", bytes(32)), 7, SEAL.root).text, "not among those"),
        (SEAL.text.partition("—")[0], "not a signed note"),
        (SEAL.text.replace("\n7\n", "\n07\n"), "not a seal"),
        (SIGNER.sign(SIGNER.public.open(SEAL.text).replace("/a", "/b", 1)), "is of the log"),
        (SEAL.text + (SEAL.text.splitlines()[-1] + "\n") * 200, "not a signed note"),
        ("x" * 200_000, "at most"),
    ],
    ids=["edited", "other-key", "unsigned", "leading-zero", "other-log", "many-signatures", "huge"],
)
def test_a_bad_seal_is_refused(note, why):
    with pytest.raises(BadProof, match=why):
        Seal.open(note, SIGNER.public)
