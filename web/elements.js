// The only way in which the pack makes elements. Strings become text nodes, so nothing is ever read as markup.

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** Adds to a widget's callback, keeping the one that it has. */
export function onChange(widget, listener) {
  const earlier = widget.callback;
  widget.callback = function (...values) {
    const result = earlier?.apply(this, values);
    listener();
    return result;
  };
}

export function widgetNamed(node, name) {
  return node.widgets?.find((widget) => widget.name === name);
}
