import { html, useEffect, useState } from "../lib/preact.js";

// An input that a refresh cannot disturb. While it has the focus, it shows what the user has typed.
// Otherwise, and after Back or Forward, it shows `value`.
//
// onType(text) is called at each key. onCommit(text) is called at Enter, and on leaving after an edit.
// Escape drops an edit that has not been committed. Other properties go to the element.
export function TextInput({ value, onType, onCommit, ...attributes }) {
  const [draft, setDraft] = useState();
  const text = draft?.text ?? String(value ?? "");

  useEffect(() => {
    const drop = () => setDraft();
    addEventListener("hashchange", drop);
    return () => removeEventListener("hashchange", drop);
  }, []);

  function onInput({ target }) {
    setDraft({ text: target.value, edited: true });
    onType?.(target.value);
  }

  function onKeyDown({ key, target, isComposing }) {
    if (isComposing || !["Enter", "Escape"].includes(key)) return;
    if (key === "Enter") onCommit?.(target.value);
    setDraft();
  }

  function onBlur({ target }) {
    // A look at another window is not the end of an edit.
    if (document.activeElement === target) return;
    if (draft?.edited) onCommit?.(target.value);
    setDraft();
  }

  const onFocus = () => setDraft((last) => last ?? { text });
  return html`<input autocomplete="off" ...${{ ...attributes, onInput, onKeyDown, onBlur, onFocus }} value=${text} />`;
}
