"""The receipt for an erasure: a signed note that carries its own proof of being in the tree."""

from dataclasses import asdict, dataclass, field

import orjson

from statelog_schemas.limits import MIB
from statelog_schemas.proofs import merkle
from statelog_schemas.proofs.notes import BadProof, PublicKey, Signer, from_base64, to_base64
from statelog_schemas.proofs.seals import Leaf, LeafKind, Seal, subject_of
from statelog_schemas.times import format_us

TITLE = "statelog erasure receipt 1\n"
ERASURE_AGENTS_MAX = 100_000
RECEIPT_BYTES_MAX = 96 * MIB


@dataclass(frozen=True)
class Mention:
    """A place in another agent that holds one of the texts that an erasure looked for."""

    # Which of the texts, counted from 1.
    text: int
    agent_id: str
    version: int
    # Such as "state", "input" or "alert". The path is a JSON Pointer into that.
    part: str
    path: str
    on_branch: bool


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The erasure's leaves are the last of `seal`, and `frontier` stands for all those before them."""

    time_us: int
    records: int
    remains: list[str]
    seal: str
    frontier: list[bytes]
    subjects: list[bytes]
    # The salt of each erased id. The copy that the server keeps has none, so it names nobody.
    salts: dict[str, bytes] = field(default_factory=dict)
    # Instead, the salts alone of the erased ids that hold a text which was looked for.
    unnamed: list[bytes] = field(default_factory=list)
    # The server's copy has none of these either. In ids and paths, "[text 1]" stands for the first text.
    mentions: list[Mention] = field(default_factory=list)

    @property
    def agents(self) -> list[str]:
        return list(self.salts)

    def covers(self, agent_id: str) -> bool:
        """Whether this id is among the erased ones, named or not."""
        subjects = set(self.subjects)
        return agent_id in self.salts or any(subject_of(agent_id, salt) in subjects for salt in self.unnamed)

    def leaves(self) -> list[Leaf]:
        return [Leaf(LeafKind.ERASURE, subject, time_us=self.time_us) for subject in self.subjects]

    def sign(self, signer: Signer) -> str:
        body = {
            "time": format_us(self.time_us),
            "time_us": self.time_us,
            "records": self.records,
            "remains": self.remains,
            "agents": {agent_id: to_base64(salt) for agent_id, salt in self.salts.items()},
            "unnamed": [to_base64(salt) for salt in self.unnamed],
            "mentions": [asdict(each) for each in self.mentions],
            "subjects": [to_base64(subject) for subject in self.subjects],
            "frontier": [to_base64(node) for node in self.frontier],
            "seal": self.seal,
        }
        return signer.sign(TITLE + orjson.dumps(body, option=orjson.OPT_INDENT_2).decode() + "\n")

    @classmethod
    def open(cls, note: str, key: PublicKey) -> "Receipt":
        """Raises BadProof unless the key signed the receipt, and its seal holds the erasure."""
        if len(note) > RECEIPT_BYTES_MAX:
            raise BadProof(f"A receipt has at most {RECEIPT_BYTES_MAX:,} bytes.")
        text = key.open(note)
        if not text.startswith(TITLE):
            raise BadProof("This is not an erasure receipt.")
        try:
            body = orjson.loads(text.removeprefix(TITLE))
            receipt = cls(
                time_us=body["time_us"],
                records=body["records"],
                remains=body["remains"],
                seal=body["seal"],
                frontier=[from_base64(node) for node in body["frontier"]],
                subjects=[from_base64(subject) for subject in body["subjects"]],
                salts={agent_id: from_base64(salt) for agent_id, salt in body["agents"].items()},
                unnamed=[from_base64(salt) for salt in body.get("unnamed", ())],
                mentions=[Mention(**each) for each in body.get("mentions", ())],
            )
            seal = Seal.open(receipt.seal, key)
            tree = merkle.Frontier(seal.size - len(receipt.subjects), receipt.frontier)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BadProof(f"The receipt is damaged: {error}") from None
        for leaf in receipt.leaves():
            tree.append(merkle.leaf_hash(leaf.encode()))
        named = {subject_of(agent_id, salt) for agent_id, salt in receipt.salts.items()}
        if tree.root() != seal.root or not named <= set(receipt.subjects):
            raise BadProof("The receipt's seal does not hold this erasure.")
        return receipt
