// A window above the canvas that leaves ComfyUI's own controls in reach.
import { adoptStyle } from "./report/panel.js";
import { button, element } from "./report/text.js";

const FRAME = `position: fixed; inset: 56px 0 auto; margin: 0 auto; z-index: 1500; padding: 0; border-radius: 8px;
  max-width: 94vw; border: 1px solid var(--border-color, gray); box-shadow: 0 8px 32px #0008; overflow: hidden`;

/** Returns `show(body, footer)` and `close()`. `onClose` may return false to keep it open. */
export function openDialog(title, onClose, width = 780) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "weightpress-dialog", ariaLabel: title });
  const host = dialog.appendChild(document.createElement("div"));
  const [body, footer] = [element("div.panel.body"), element("footer")];
  const close = () => onClose() !== false && dialog.remove();
  const cross = Object.assign(button("close", "✕", close), { ariaLabel: "Close" });
  adoptStyle(host).append(element("div.window", element("header", element("h1", title), cross), body, footer));
  dialog.style.cssText = `${FRAME}; width: ${width}px`;
  // Otherwise the canvas would take typing for its shortcuts.
  for (const kind of ["keydown", "keyup", "paste", "copy"]) dialog.addEventListener(kind, (event) => event.stopPropagation());
  dialog.addEventListener("keydown", (event) => event.key === "Escape" && close());
  document.body.append(dialog);
  dialog.show();
  return {
    close,
    show(content, actions) {
      body.replaceChildren(...content.filter(Boolean));
      footer.replaceChildren(...actions.filter(Boolean));
    },
  };
}
