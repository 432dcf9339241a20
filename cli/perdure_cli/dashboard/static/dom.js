// The only module that makes DOM nodes. Anything that `h` did not make becomes a text node.
// A redraw changes only what differs, so scroll, focus, selected text and typing all survive it.

class Tag {
  constructor(name, props, children) {
    Object.assign(this, { name, props, children });
  }
}

const shown = (child) => child !== null && child !== undefined && child !== false && child !== "";
const normalize = (children) =>
  children
    .flat(Infinity)
    .filter(shown)
    .map((child) => (child instanceof Tag ? child : String(child)));

/** `h("a.big", {href}, "text")`. `key` keeps a node's identity; `ref` gets the node once it is drawn. */
export function h(selector, props, ...children) {
  const [name, ...classes] = selector.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ");
  return new Tag(name || "div", { ...props, class: names || null }, normalize(children));
}

const drawn = new WeakMap();
const identity = (child) =>
  child instanceof Tag
    ? `${child.name} ${child.props.key ?? child.props.class?.split(" ")[0]}`
    : "#";

export function render(parent, ...children) {
  const refs = [];
  patchChildren(parent, normalize(children), refs);
  for (const call of refs) call();
}

function patchChildren(parent, children, refs) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    const id = identity(drawn.get(node));
    spare.has(id) ? spare.get(id).push(node) : spare.set(id, [node]);
  }
  const nodes = children.map(
    (child) =>
      spare.get(identity(child))?.shift() ??
      (child instanceof Tag ? document.createElement(child.name) : document.createTextNode("")),
  );
  // Removing first leaves the others in place: a node that is moved loses the focus.
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    patch(node, children[index], refs);
  });
}

function patch(node, child, refs) {
  const before = drawn.get(node);
  if (before === child) return;
  drawn.set(node, child);
  if (!(child instanceof Tag)) return void (node.data = child);
  patchChildren(node, child.children, refs);
  for (const name in { ...before?.props, ...child.props }) {
    if (child.props[name] !== before?.props[name]) setProp(node, name, child.props[name]);
  }
  if (child.props.ref) refs.push(() => child.props.ref(node));
}

function setProp(node, name, value) {
  if (name === "key" || name === "ref") return;
  if (name.startsWith("on") || name === "checked") node[name] = value ?? null;
  else if (name === "value") node.value = value ?? "";
  else if (name === "style") node.style.cssText = value ?? "";
  else if (name.startsWith("aria-") && value === false) node.setAttribute(name, "false");
  else if (value === null || value === undefined || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}

let draw = () => {};
let due = false;

export function mount(parent, view) {
  draw = () => render(parent, view());
  draw();
}

export function redraw() {
  if (due) return;
  due = true;
  queueMicrotask(() => {
    due = false;
    draw();
  });
}
