import { svg } from "./dom.js";

const PATHS = {
  sandboxes: "M10 2.5l6.5 3.7v7.6L10 17.5l-6.5-3.7V6.2zM3.5 6.2L10 10l6.5-3.8M10 10v7.5",
  approvals: "M10 2.5l6 2.2v5c0 3.8-2.6 6.4-6 7.8-3.4-1.4-6-4-6-7.8v-5zM7.4 9.8l1.9 1.9 3.4-3.6",
  backends: "M3 4h14v5H3zM3 11h14v5H3zM6 6.5h.1M6 13.5h.1",
  quotas: "M4.2 15a7 7 0 1 1 11.6 0zM10 11.5l3-4",
  usage: "M3 3v14h14M7 13.5V10M11 13.5V6M15 13.5V8.5",
  folder: "M2.5 4.5h5l2 2h8v9h-15z",
  file: "M5 2.5h6.5L15 6v11.5H5zM11 2.5V6.5h4",
  link: "M8 4H4v12h12v-4M11 3.5h5.5V9M16.5 3.5L9 11",
  terminal: "M4 5.5L8.5 10 4 14.5M10.5 15H16",
  download: "M10 3v10M6 9l4 4 4-4M4 16.5h12",
  search: "M9 3.5a5.5 5.5 0 1 0 0 11 5.5 5.5 0 0 0 0-11zM13 13l4 4",
};

export const icon = (name) => svg("svg", { class: "icon", viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
