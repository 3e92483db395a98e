import { html, useEffect, useState } from "../lib/preact.js";

// An input that a refresh cannot disturb. While it has the focus, it shows what the user has typed.
// Otherwise, and after Back or Forward, it shows `value`.
//
// onType(text) is called at each key. onCommit(text) is called at Enter, and on leaving after an edit.
// Escape drops an edit that has not been committed. With `multiline` it is a text area, in which
// Ctrl+Enter commits and leaving does not. Other properties go to the element.
export function TextInput({ value, onType, onCommit, multiline, ...attributes }) {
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

  function onKeyDown({ key, target, isComposing, ctrlKey, metaKey }) {
    if (isComposing || !["Enter", "Escape"].includes(key) || (multiline && !ctrlKey && !metaKey)) return;
    if (key === "Enter") onCommit?.(target.value);
    setDraft();
  }

  function onBlur({ target }) {
    // A look at another window is not the end of an edit.
    if (document.activeElement === target) return;
    if (draft?.edited && !multiline) onCommit?.(target.value);
    setDraft();
  }

  const onFocus = () => setDraft((last) => last ?? { text });
  return html`<${multiline ? "textarea" : "input"} autocomplete="off" ...${{ ...attributes, onInput, onKeyDown, onBlur, onFocus }} value=${text} />`;
}
