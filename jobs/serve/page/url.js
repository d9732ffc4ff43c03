// The state in the page's URL, which therefore survives a reload and can be shared.

export const getUrlParameter = (name) => new URLSearchParams(location.search).get(name);

/** Set the query parameter `name` to `value`, without a new history entry. */
export function setUrlParameter(name, value) {
  const url = new URL(location.href);
  url.searchParams.set(name, value);
  history.replaceState(null, "", url);
}
