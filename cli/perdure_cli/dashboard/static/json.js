// Indents JSON without turning it into values, which would round big numbers and drop repeated keys.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"?|[{[]\s*[}\]]|[{}[\],:]|[^\s{}[\],:"]+/g;
const DEEPEST_INDENT = 20;

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** [kind, text] pairs, or null if it is not JSON. Text that was `cut` need only begin like JSON. */
export function indented(text, cut) {
  if (!(cut ? /^\s*(\{\s*"|\[\s*[-\d"{[])/.test(text) : isJson(text))) return null;
  const pieces = [];
  let depth = 0;
  const newline = () => `\n${"  ".repeat(Math.max(Math.min(depth, DEEPEST_INDENT), 0))}`;
  for (const [token] of text.matchAll(TOKEN)) {
    if (token === "{" || token === "[") {
      depth += 1;
      pieces.push(["", token + newline()]);
    } else if (token === "}" || token === "]") {
      depth -= 1;
      pieces.push(["", newline() + token]);
    } else if (token === ",") {
      pieces.push(["", token + newline()]);
    } else if (token === ":") {
      pieces.at(-1)[0] = "key";
      pieces.push(["", ": "]);
    } else if ("{[".includes(token[0])) {
      pieces.push(["", token[0] + token.at(-1)]);
    } else {
      pieces.push([token[0] === '"' ? "string" : "literal", token]);
    }
  }
  return pieces;
}

/** Why a form's text cannot be sent as a payload, if it cannot. */
export const jsonProblem = (text) =>
  text.trim() && !isJson(text)
    ? 'This is not JSON. Plain text needs quotes, as in "approved".'
    : "";

/** For one line: a JSON string without its quotes, and anything else as it is. */
export const inline = ({ text, truncated }) =>
  truncated ? `${text}…` : text.startsWith('"') && isJson(text) ? JSON.parse(text) : text;
