// Who is signed in: the answer of v1/whoami.

import { createContext, useContext } from "./preact.js";

export const Session = createContext();

const allows = (caller, ...roles) => caller.roles.some((role) => role === "admin" || roles.includes(role));

export const mayRead = (caller) => allows(caller, "read", "operate");

export function useSession() {
  const caller = useContext(Session);
  return { ...caller, mayOperate: allows(caller, "operate") };
}
