import { signIn } from "../api.js";
import { h, put } from "../dom.js";
import { brand } from "../shell.js";
import { field, problem, prose } from "../widgets.js";

/** `error` says why the last session ended, or why a link did not start one. */
export function signInForm(error, onSignedIn) {
  const trouble = h("div.trouble", {}, error && problem(error));
  const key = h("input", { type: "password", required: true, autocomplete: "off", placeholder: "sy_…", maxlength: 200 });

  async function onsubmit(event) {
    event.preventDefault();
    await signIn({ key: key.value }).then(onSignedIn, (error) => put(trouble, problem(error)));
  }
  return h("main.sign-in", {},
    h("form.card", { onsubmit },
      brand(),
      h("h1", {}, "Sign in"),
      trouble,
      h("p.muted", {}, prose("Run `sandyard console` to come here signed in, or paste a key. The browser does not keep it.")),
      field("API key", key),
      h("button.primary", {}, "Sign in"),
    ),
  );
}
