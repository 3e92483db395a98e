import base64
import hashlib
import json

import pytest

from statelog_schemas.proofs import merkle
from tests.support import shared


def plain_root(leaves):
    """The definition in RFC 6962, section 2.1."""
    if len(leaves) < 2:
        return hashlib.sha256(b"\0" + leaves[0] if leaves else b"").digest()
    split = max(2**power for power in range(16) if 2**power < len(leaves))
    return hashlib.sha256(b"\1" + plain_root(leaves[:split]) + plain_root(leaves[split:])).digest()


def cases(name):
    for case in json.loads((shared.data("merkle") / name).read_text()):
        hashes = {key: base64.b64decode(case[key] or "") for key in case if key.startswith(("root", "leafH"))}
        yield case | hashes | {"proof": [base64.b64decode(node or "") for node in case["proof"] or []]}


def test_the_published_inclusion_cases():
    results = [
        (c["file"], merkle.is_included(c["leafHash"], c["leafIdx"], c["treeSize"], c["proof"], c["root"]))
        for c in cases("inclusion.json")
    ]
    assert results == [(case["file"], not case["wantErr"]) for case in cases("inclusion.json")]
    assert len(results) == 98


def test_the_published_consistency_cases():
    results = [
        (c["file"], merkle.is_consistent(c["size1"], c["root1"], c["size2"], c["root2"], c["proof"]))
        for c in cases("consistency.json")
    ]
    assert results == [(case["file"], not case["wantErr"]) for case in cases("consistency.json")]
    assert len(results) == 98


def test_every_root_and_proof_of_small_trees():
    leaves = [bytes([number]) for number in range(40)]
    roots = [plain_root(leaves[:size]) for size in range(41)]
    tree, nodes = merkle.Frontier(), {}
    assert tree.root() == roots[0]

    def node(level, index):
        return nodes[level, index]

    for size, leaf in enumerate(leaves, 1):
        for level, made in enumerate(tree.append(merkle.leaf_hash(leaf))):
            nodes[level, (size - 1) >> level] = made
        assert tree.root() == merkle.Frontier.read(node, size).root() == roots[size]
        for index in range(size):
            proof = merkle.inclusion_proof(node, index, size)
            assert merkle.is_included(merkle.leaf_hash(leaves[index]), index, size, proof, roots[size])
            assert not merkle.is_included(merkle.leaf_hash(b"other"), index, size, proof, roots[size])
            proof = merkle.consistency_proof(node, index + 1, size)
            assert merkle.is_consistent(index + 1, roots[index + 1], size, roots[size], proof)
            assert not merkle.is_consistent(index + 1, roots[index], size, roots[size], proof)


def test_a_frontier_must_fit_its_size():
    with pytest.raises(ValueError, match="cannot make a tree"):
        merkle.Frontier(3, [bytes(32)])
