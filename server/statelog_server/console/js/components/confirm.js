// What all changes made from the console share: the role that they need, a confirmation, and a receipt.

import { number } from "../lib/format.js";
import { html, useLayoutEffect, useRef, useState } from "../lib/preact.js";
import { useSession } from "../lib/session.js";
import { Problem } from "./basics.js";

const NAMED_MAX = 3;
const NAME_KEY = "statelog-author";
const UNKNOWN_OUTCOME = "It may have been done all the same, so look before you try again.";

// A button that needs the role operate. `obstacle` is another reason for which it is off.
export function Operate({ obstacle, children, ...attributes }) {
  const why = useSession().mayOperate ? obstacle : "This needs the role operate.";
  return html`<button type="button" disabled=${!!why} title=${why || null} ...${attributes}>${children}</button>`;
}

// A tooltip is out of reach on a phone, so each page with such buttons also says this once.
export function WhyOff({ to }) {
  const { mayOperate, name } = useSession();
  if (mayOperate) return null;
  return html`<p class="faint why-off">The buttons are off: to ${to} takes the role operate, and ${name} may only read.</p>`;
}

export function firstFew(names) {
  const more = names.length > NAMED_MAX ? `, and ${number(names.length - NAMED_MAX)} more` : "";
  return names.slice(0, NAMED_MAX).join(", ") + more;
}

export function Field({ label, children }) {
  return html`<label class="field"><span class="faint">${label}</span>${children}</label>`;
}

// A modal form. `reason` is "required", "optional" or "none". The children explain, and may add fields.
//
// onConfirm(fields) gets each field by its name, with `reason` and `author`. If it throws, the form
// stays open with the error and all that was typed. Otherwise onClose() is called.
export function Confirm({ title, verb, reason = "required", onConfirm, onClose, children }) {
  const dialog = useRef();
  const [{ busy, error }, setState] = useState({});
  // A server without tokens does not know who is there.
  const asksName = useSession().open;
  useLayoutEffect(() => dialog.current.showModal(), []);

  async function submit(event) {
    event.preventDefault();
    if (busy) return;
    const fields = Object.fromEntries(new FormData(event.target));
    if (asksName) localStorage.setItem(NAME_KEY, fields.author);
    setState({ busy: true });
    try {
      await onConfirm(fields);
      dialog.current?.close();
    } catch ({ message, status }) {
      setState({ error: { message: status === 0 ? `${message} ${UNKNOWN_OUTCOME}` : message } });
    }
  }

  const events = {
    onclose: onClose,
    oncancel: (event) => busy && event.preventDefault(),
    // The page behind has keys of its own, such as the arrows that step through versions.
    onKeyDown: (event) => event.stopPropagation(),
  };
  return html`
    <dialog class="confirm" ref=${dialog} aria-label=${title} ...${events}>
      <form class="stack" onSubmit=${submit}>
        <h2>${title}</h2>
        ${children}
        ${reason !== "none" && html`<${Reason} required=${reason === "required"} />`}
        ${asksName && html`<${Author} />`}
        ${error && html`<${Problem} error=${error} />`}
        <div class="row">
          <button class="primary" disabled=${busy}>${busy ? "Sending…" : verb}</button>
          <button type="button" disabled=${busy} onClick=${() => dialog.current.close()}>Cancel</button>
        </div>
      </form>
    </dialog>
  `;
}

function Reason({ required }) {
  return html`<${Field} label=${required ? "Reason" : "Reason (optional)"}>
    <input name="reason" autofocus autocomplete="off" maxlength="2000" required=${required} />
  <//>`;
}

function Author() {
  return html`<${Field} label="Your name (optional)">
    <input name="author" maxlength="200" defaultValue=${localStorage.getItem(NAME_KEY) ?? ""} />
  <//>`;
}

// Opens confirmations from any depth of a page, and keeps them open while the rows behind them change.
//
// ask(Dialog, properties, afterwards) opens one. It gets `onClose`, and `onDone`, which takes sentences for
// the receipt and calls afterwards().
// `shown` goes into the page. `round` grows after each, also a failed one, which may have done a part.
export function useConfirmations() {
  const [asked, setAsked] = useState();
  const [receipt, setReceipt] = useState();
  const [round, setRound] = useState(0);
  const onClose = () => {
    setAsked();
    setRound((last) => last + 1);
  };
  const onDone = (sentences) => {
    setReceipt(sentences);
    asked.afterwards?.();
  };
  const shown = html`
    ${asked && html`<${asked.Dialog} ...${asked.properties} onClose=${onClose} onDone=${onDone} />`}
    ${receipt?.length > 0 && html`<${Receipt} sentences=${receipt} onClose=${() => setReceipt()} />`}
  `;
  const ask = (Dialog, properties, afterwards) => {
    setReceipt();
    setAsked({ Dialog, properties, afterwards });
  };
  return { ask, shown, round };
}

function Receipt({ sentences, onClose }) {
  return html`
    <div class="notice notice-accent receipt" role="status">
      <span>${sentences.join(" ")}</span>
      <button type="button" class="plain" aria-label="Dismiss" onClick=${onClose}>✕</button>
    </div>
  `;
}

// Sends the items in turn. If one fails, the error says how far it got, and the next try goes on from there.
export function useBatch() {
  const answers = useRef(new Map()).current;
  return async (items, send) => {
    const keys = items.map((item) => JSON.stringify(item));
    for (const [at, item] of items.entries()) {
      try {
        if (!answers.has(keys[at])) answers.set(keys[at], await send(item));
      } catch (error) {
        if (at) error.message = `${at} of ${items.length} are done. The next failed: ${error.message}`;
        throw error;
      }
    }
    return keys.map((key) => answers.get(key));
  };
}
