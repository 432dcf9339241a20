// Calls to the management API, through the dashboard's server.

/** The app that this page shows. Without one, the server chooses its first. */
export const app = new URLSearchParams(location.search).get("app") ?? "";
/** Every app that this dashboard covers, once `main.js` has asked. It only grows. */
export const apps = [];

/** A failed call, with a message that the pages can show as it is. Status 0 means no answer. */
export class ApiError extends Error {
  constructor(status, message, code) {
    super(message);
    Object.assign(this, { status, code });
  }

  /** The request was fine, and nothing was there to answer it. */
  get outage() {
    return this.status === 0 || this.status === 502;
  }
}

export function queryOf(params) {
  const given = Object.entries(params).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

async function call(path, options, inApp) {
  let response, body;
  try {
    const headers = {
      "X-Perdure-Dashboard": "1",
      "X-Perdure-App": encodeURIComponent(inApp || app || (apps[0] ?? "")),
      "Content-Type": "application/json",
    };
    response = await fetch(`/api/${path}`, { ...options, headers });
    body = await response.json();
  } catch (error) {
    if (error.name === "TimeoutError")
      throw new ApiError(0, "The sidecar is not answering in time.");
    if (response && !response.ok) throw new ApiError(response.status, response.statusText);
    throw new ApiError(
      0,
      "The dashboard's server does not answer. Is “perdure dashboard” running?",
    );
  }
  if (!response.ok) throw new ApiError(response.status, body.message, body.errorCode);
  return body;
}

export const get = (route, params = {}, signal = null, inApp = null) =>
  call(route + queryOf(params), { signal }, inApp);
export const post = (route, body) => call(route, { method: "POST", body: JSON.stringify(body) });
