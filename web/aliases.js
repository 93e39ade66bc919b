// A node that replaces one of KJNodes' gets that node's values unchanged. This turns them into our listed choices.

import { onChange, widgetNamed } from "./elements.js";

export function acceptAliases(node) {
  const { required, optional } = node.constructor.nodeData.input;
  for (const [name, [, options]] of Object.entries({ ...required, ...optional })) {
    const aliases = options?.sagepatch_aliases;
    if (!aliases) continue;
    const widget = widgetNamed(node, name);
    onChange(widget, () => {
      for (const [input, value] of Object.entries(aliases[widget.value] ?? {})) {
        widgetNamed(node, input).value = value;
      }
    });
  }
}
