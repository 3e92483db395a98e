"""Named tokens, and the roles of people and groups."""

from collections.abc import Iterable, Mapping

from statelog.http import Http
from statelog_schemas.api import tokens as api
from statelog_schemas.errors import InvalidInput


class TokenMethods:
    """All but whoami() need the admin role, and reach only what lies within the admin's own team."""

    _http: Http

    def create_token(
        self,
        name: str,
        *,
        role: api.Role,
        types: str | Iterable[str] = (),
        tags: Mapping[str, str | Iterable[str]] | None = None,
        expires: str = api.EXPIRES_DEFAULT,
    ) -> api.NewToken:
        """The answer's "token" is the secret, which cannot be shown again. Its "notes" are worth reading.

        `expires` is a duration, a time or "never". A name such as "person:kim@example.com" or "group:ops"
        gives the role to those whom a trusted proxy signs in, and has no secret.
        """
        pairs = []
        for tag, given in (tags or {}).items():
            # Passing over it would make a wider token than was meant.
            if "=" in tag or not (values := _listed(given)):
                raise InvalidInput(f"The tag {tag!r} has no value, or has = in its name.")
            pairs += [f"{tag}={value}" for value in values]
        return self._http.ask(
            api.PostToken(name=name, role=role, types=_listed(types), tags=pairs, expires=expires)
        )

    def rotate_token(
        self, name: str, *, grace: str = api.GRACE_DEFAULT, expires: str | None = None
    ) -> api.NewToken:
        """A new secret under the same name. The old one works until the grace is over."""
        return self._http.ask(api.PostTokenRotation(name=name, grace=grace, expires=expires))

    def revoke_token(self, name: str) -> list[api.TokenJson]:
        return self._http.ask(api.PostTokenRevocation(name=name))["tokens"]

    def tokens(self, *, ended: bool = False) -> list[api.TokenJson]:
        """Oldest first, without their secrets. With `ended`, also those that expired or were revoked."""
        return self._http.ask(api.GetTokens(ended=ended))["tokens"]

    def whoami(self) -> api.WhoamiAnswer:
        return self._http.ask(api.GetWhoami())


def _listed(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
