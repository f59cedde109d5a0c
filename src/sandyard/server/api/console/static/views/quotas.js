import { get } from "../api.js";
import { h, svg, update } from "../dom.js";
import { duration, money, number, size } from "../format.js";
import { poll } from "../live.js";
import { heading, prose } from "../widgets.js";

export const NAMES = {
  sandboxes: "Sandboxes", cpus: "CPUs held", memory: "Memory held", disk: "Disk held", templates: "Templates and images",
  runtime: "Time this cycle", spend: "Spend this cycle", storage: "Storage", image_store: "Images and snapshots",
};

export function quantity(line, value) {
  if (line.unit) return money(value, line.unit);
  return ({ memory: size, disk: size, storage: size, image_store: size, runtime: duration }[line.name] ?? number)(value);
}

function meter(line) {
  const share = (value) => (Number(line.limit) ? Math.min((100 * (value ?? 0)) / line.limit, 100) : 100);
  const [used, held] = [share(line.used), share(Number(line.used) + Number(line.reserved))];
  const tone = held >= 100 ? "bad" : held >= 80 ? "warn" : "busy";
  return svg("svg", { class: `meter ${tone}`, role: "img", "aria-label": `${Math.round(used)}% used` },
    svg("rect", { class: "reserved", width: `${held}%`, height: "100%" }),
    svg("rect", { width: `${used}%`, height: "100%" }),
  );
}

function card(line) {
  const notes = [
    line.limit === null ? "no limit" : `${quantity(line, line.remaining)} left`,
    Number(line.reserved) > 0 && `${quantity(line, line.reserved)} reserved`,
    ...Object.entries(line.parts ?? {}).map(([kind, bytes]) => bytes > 0 && `${kind} ${size(bytes)}`),
  ];
  return h("section.card.stat", { "aria-label": NAMES[line.name] ?? line.name },
    h("span.muted", {}, NAMES[line.name] ?? line.name),
    h("strong", {}, quantity(line, line.used), line.limit !== null && h("span.muted", {}, ` of ${quantity(line, line.limit)}`)),
    line.limit !== null && meter(line),
    h("span.muted.small", {}, notes.filter(Boolean).join(" · ")),
  );
}

export function quotas(_, signal) {
  const [about, cards, advice] = [h("span"), h("div.stats.roomy"), h("div")];
  const live = poll(signal, async (signal) => {
    const { tenant, items, cycle_start, cycle_end, plan_ends } = await get("/quota", {}, { signal });
    about.textContent = `Tenant ${tenant}. This cycle runs from ${cycle_start.slice(0, 10)} to ${cycle_end.slice(0, 10)}, in UTC.`;
    about.textContent += plan_ends ? ` Its plan ends on ${plan_ends.slice(0, 10)}.` : "";
    update(cards, items.map(card));
    const how = `This tenant has no limits but on what it stores. The config sets them, as with \`max_sandboxes = 50\` under \`[tenants.${tenant}]\`.`;
    update(advice, items.every((line) => line.limit === null || line.parts) && h("p.notice", {}, prose(how)));
  }, 5000);
  return [heading("Quotas", about), live.trouble, cards, advice];
}
