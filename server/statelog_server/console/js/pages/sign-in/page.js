import { Card, Problem } from "../../components/basics.js";
import { request } from "../../lib/api.js";
import { html, useState } from "../../lib/preact.js";
import { mayRead } from "../../lib/session.js";
import { keepToken, token } from "../../lib/token.js";

// The server's advice for a token that it does not know is meant for the command line.
const isUnknown = (error) => error.message.startsWith("The token is missing or wrong");
const UNKNOWN = "This server does not know that token.";

const cannotRead = ({ name, roles }) =>
  `${name} has the ${roles.join(" and ")} role, which cannot read. Use a token with the read, operate or admin role.`;

// Either the server has refused the caller with `refusal`, or it knows a `caller` who may not read.
export function SignIn({ refusal, caller }) {
  const [message, setMessage] = useState(() => {
    if (!refusal) return cannotRead(caller);
    return isUnknown(refusal) ? token() && UNKNOWN : refusal.message;
  });

  async function submit(event) {
    event.preventDefault();
    const secret = event.target.elements.token.value.trim();
    try {
      const holder = await request("v1/whoami", { secret });
      if (mayRead(holder)) keepToken(secret);
      else setMessage(cannotRead(holder));
    } catch (error) {
      setMessage(isUnknown(error) ? UNKNOWN : error.message);
    }
  }

  return html`
    <div class="narrow sign-in">
      <${Card} title="Sign in">
        <p class="faint">
          This server needs a token. This browser keeps it, for all its tabs, until you sign out.
        </p>
        ${message && html`<${Problem} error=${{ message }} />`}
        <form class="row" onSubmit=${submit}>
          <input name="token" type="password" aria-label="Token" placeholder="Token"
            autocomplete="current-password" pattern="[ -~]+" required autofocus />
          <button class="primary">Sign in</button>
        </form>
        <p class="faint">An admin makes one with <code>statelog token create NAME --role read</code>.</p>
      <//>
    </div>
  `;
}
