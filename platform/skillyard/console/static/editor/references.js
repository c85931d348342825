// Tells expressions from text well enough to show them and to follow a renaming. The server judges them.
const STRING = String.raw`"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'`;
const PARTS = new RegExp(String.raw`\$\$\{|\$\{(?:${STRING}|\{[^{}]*\}|[^{}"'])*\}`, "gs");

export function wholeExpression(value) {
  const isWhole = typeof value === "string" && value.startsWith("${") && value.match(PARTS)?.[0] === value;
  return isWhole ? value.slice(2, -1) : undefined;
}

export const isPath = (expression) => /^(?!(true|false|null)$)[A-Za-z_]\w*(\.\w+|\[\d+\]|\["[^"]*"\])*$/.test(expression);

// `from` and `to` are such as steps.order.
export function renamed(value, from, to) {
  if (value instanceof Map) return new Map([...value].map(([key, item]) => [key, renamed(item, from, to)]));
  if (Array.isArray(value)) return value.map((item) => renamed(item, from, to));
  if (typeof value !== "string" || !/^[\w.]+$/.test(from)) return value;
  const reference = new RegExp(String.raw`${STRING}|(?<![\w.])${from.replaceAll(".", "\\.")}\b`, "gs");
  return value.replace(PARTS, (part) => part.replace(reference, (found) => (found === from ? to : found)));
}

export const isName = (text) => /^[A-Za-z_]\w{0,63}$/.test(text);
