// JSON that comes back as it went in. Objects are Maps, which keep any key in its place, and numbers stay text.
export class Numeral {
  constructor(text) {
    this.text = text;
  }
}

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\]]|[^\s"{}[\],:]+/g;

export function parse(text) {
  JSON.parse(text); // which refuses what is not JSON, so the tokens below can be trusted
  const tokens = text.match(TOKEN).values();
  const next = () => tokens.next().value;

  function read(token) {
    if (token === "[") {
      const items = [];
      while ((token = next()) !== "]") items.push(read(token));
      return items;
    }
    if (token === "{") {
      const fields = new Map();
      while ((token = next()) !== "}") {
        const key = JSON.parse(token);
        if (fields.has(key)) throw new SyntaxError(`The key ${token} is given twice`);
        fields.set(key, read(next()));
      }
      return fields;
    }
    return /^[-\d]/.test(token) ? new Numeral(token) : JSON.parse(token);
  }

  return read(next());
}

export function stringify(value, indent = "", margin = "\n") {
  if (value instanceof Numeral) return value.text;
  const isMap = value instanceof Map;
  if (!isMap && !Array.isArray(value)) return JSON.stringify(value);
  const write = (item) => stringify(item, indent, margin + indent);
  const items = isMap ? [...value].map(([key, item]) => `${JSON.stringify(key)}: ${write(item)}`) : value.map(write);
  const [open, close] = isMap ? "{}" : "[]";
  if (!indent || !items.length) return open + items.join(", ") + close;
  return open + items.map((item) => margin + indent + item).join(",") + margin + close;
}

export const mapOf = (fields) => new Map(Object.entries(fields));

// Text as it is, and anything else as JSON.
export const shown = (value) => (typeof value === "string" ? value : stringify(value ?? null));
