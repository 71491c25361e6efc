// The form of settings. It keeps what the user has changed, so that the rest follows the model's own defaults.
import { recall, remember } from "./memory.js";

const form = document.getElementById("settings");
const toggle = document.getElementById("toggle");
const { seed, system, template } = form.elements;
const numbers = [...form.querySelectorAll("input[type=number]")];
const changed = recall("settings") ?? {};
const propertyOf = (input) => (input.type === "checkbox" ? "checked" : "value");

function setOpen(isOpen) {
  form.hidden = !isOpen;
  toggle.ariaExpanded = isOpen;
}

export function fillSettings({ defaults, has_template }) {
  for (const input of numbers) input.value = defaults[input.id] ?? input.value;
  for (const input of form.elements) input[propertyOf(input)] = changed[input.id] ?? input[propertyOf(input)];
  template.disabled = !has_template;
  template.checked &&= has_template;
}

// Returns nothing if a field is not valid, and shows the user that field.
export function readSettings() {
  if (!form.checkValidity()) setOpen(true);
  if (!form.reportValidity()) return undefined;
  const parameters = Object.fromEntries(numbers.map((input) => [input.id, input.valueAsNumber]));
  if (seed.value.trim()) parameters.seed = BigInt(seed.value);
  return { parameters, system: system.value, isChat: template.checked };
}

form.oninput = ({ target }) => {
  changed[target.id] = target[propertyOf(target)];
  remember("settings", changed);
};
toggle.onclick = () => setOpen(form.hidden);
setOpen(matchMedia("(min-width: 56rem)").matches);
