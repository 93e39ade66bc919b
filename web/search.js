// The editor's search finds a node by its aliases, but ranks by its names alone.

/** An alias that was typed in full then counts as the node's very name. */
export function rankByAliases(definitions) {
  for (const definition of definitions.filter(({ category }) => category === "SagePatch")) {
    definition.postProcessSearchScores = function (scores) {
      const [match, ...rest] = Object.getPrototypeOf(this).postProcessSearchScores.call(this, scores);
      const typed = document.activeElement?.value?.trim().toLowerCase();
      return [this.search_aliases?.includes(typed) ? 0 : match, ...rest];
    };
  }
}
