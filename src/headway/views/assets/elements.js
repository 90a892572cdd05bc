"use strict";

/** Children that are strings become text, never markup. */
function element(tag, properties = {}, ...children) {
  const { style = {}, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  for (const [name, value] of Object.entries(style)) made.style.setProperty(name, value);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

/** Buttons of which one is pressed. `choose` is called with its number. */
function tabs(names, choose, first = 0) {
  const press = (number) => {
    buttons.forEach((button, index) => (button.ariaPressed = index === number));
    choose(number);
  };
  const buttons = names.map((name, number) =>
    element("button", { type: "button", onclick: () => press(number) }, name));
  press(first);
  return element("div", { className: "tabs", role: "group" }, buttons);
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;

/** A token that is only spacing would not show. */
const visible = (token) => token.trim() || token.replaceAll(" ", "␣").replace(/\s/g, "↵");
