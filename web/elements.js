// The only way in which the pack makes elements. Strings become text nodes, so nothing is ever read as markup.

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const QUOTED_NAME = /`([\w .+=/">-]+)`/; // As the log marks a name. A command's own backticks are escaped, and stay.

/** The pieces of a text, with each name as code. */
export function prose(text) {
  return text.split(QUOTED_NAME).map((piece, place) => (place % 2 ? element("code", "", piece) : piece));
}

/** For where the editor takes only a string. */
export function plain(text) {
  return text.split(QUOTED_NAME).reduce((joined, piece, place) => joined + (place % 2 ? `“${piece}”` : piece));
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
