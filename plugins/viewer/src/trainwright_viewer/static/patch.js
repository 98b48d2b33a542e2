// Updates the page in place. A view always renders the whole page, and this file changes only what differs, so that
// open sections, typed text, the focus and scroll positions stay with the elements that the user gave them to.
//
// Each node has a `key` that is unique among its siblings. By default, the key is the node's place in the view's
// code, which counts the children that a condition has left out. The members of a list that can grow anywhere but at
// its end need keys of their own, from `keyed`.

// These attributes hold what the user did, and not what the view rendered.
const USER_ATTRIBUTES = ["open", "value"];
const HANDLERS = ["onchange", "onclick", "oninput"];

function keyed(key, element) {
  element.key = `key ${key}`;
  return element;
}

/** Flatten nested children into keyed nodes. Strings become text nodes, and null, undefined and false are dropped. */
function toNodes(children, place = "") {
  return children.flatMap((child, index) => {
    if (child == null || child === false) return [];
    if (Array.isArray(child)) return toNodes(child, `${place}${index}.`);
    const node = child instanceof Node ? child : new Text(child);
    node.key ??= `${place}${index}`;
    return [node];
  });
}

function identityOf(node) {
  return `${node.nodeName} ${node.key}`;
}

/** Make the children of `parent` equal to `freshNodes`, and keep each existing child that has a counterpart. */
function patchChildren(parent, freshNodes) {
  const unmatched = Map.groupBy(parent.childNodes, identityOf);
  const nodes = freshNodes.map((fresh) => {
    const existing = unmatched.get(identityOf(fresh))?.shift();
    if (existing) patchNode(existing, fresh);
    return existing ?? fresh;
  });
  for (const node of [...unmatched.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchNode(node, fresh) {
  if (node instanceof Text) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  if (node.updateFrom) {
    node.updateFrom(fresh); // The element manages its own children.
    return;
  }
  const isField = node.matches("input, select");
  for (const name of unique([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (USER_ATTRIBUTES.includes(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  for (const handler of HANDLERS) node[handler] = fresh[handler];
  const { value } = fresh;
  patchChildren(node, [...fresh.childNodes]);
  // Setting a field to the value that it already has would still discard a half-typed number, such as "0.".
  if (isField && node.value !== value) node.value = value;
}
