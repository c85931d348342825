// Reading and changing a document by path. A change makes a new document and touches nothing off its path,
// which is what keeps the keys that the editor knows nothing of, and makes undo a matter of keeping the old one.
export const asMap = (value) => (value instanceof Map ? value : new Map());
export const asList = (value) => (Array.isArray(value) ? value : []);

export function getIn(value, path) {
  return path.reduce((holder, key) => (typeof key === "number" ? asList(holder)[key] : asMap(holder).get(key)), value);
}

// Setting undefined removes.
export function setIn(holder, [key, ...rest], value) {
  if (value === undefined && getIn(holder, [key, ...rest]) === undefined) return holder;
  const item = rest.length ? setIn(getIn(holder, [key]), rest, value) : value;
  if (typeof key === "number") return asList(holder).toSpliced(key, 1, ...(item === undefined ? [] : [item]));
  const fields = new Map(asMap(holder));
  if (item === undefined) fields.delete(key);
  else fields.set(key, item);
  return fields;
}

// For a key that people look for near the top: if it is new, it goes before the first of `later`.
export function setBefore(document, path, value, later) {
  if (value === undefined || getIn(document, path) !== undefined) return setIn(document, path, value);
  const parent = path.slice(0, -1);
  const entries = [...asMap(getIn(document, parent))];
  const at = entries.findIndex(([key]) => later.includes(key));
  const fields = new Map(entries.toSpliced(at < 0 ? entries.length : at, 0, [path.at(-1), value]));
  return parent.length ? setIn(document, parent, fields) : fields;
}

export function renameKey(document, path, name) {
  const parent = path.slice(0, -1);
  const entries = [...getIn(document, parent)].map(([key, item]) => [key === path.at(-1) ? name : key, item]);
  return setIn(document, parent, new Map(entries));
}

export const startsWith = (path, start) => start.every((key, at) => path[at] === key);
export const isSame = (path, other) => path?.length === other.length && startsWith(path, other);

export function freeName(wanted, taken) {
  let name = wanted;
  for (let number = 2; taken.has(name); number++) name = `${wanted}_${number}`;
  return name;
}
