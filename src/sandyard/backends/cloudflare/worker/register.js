import { DurableObject } from "cloudflare:workers";

const PAGE = 1000;

/** The sandboxes of one installation. A Worker cannot list its Durable Objects. */
export class Register extends DurableObject {
  add(id) {
    this.ctx.storage.kv.put(id, true);
  }

  remove(id) {
    return this.ctx.storage.kv.delete(id);
  }

  list(after, limit = PAGE) {
    const page = this.ctx.storage.kv.list({ ...(after && { startAfter: after }), limit: Math.min(limit, PAGE) });
    return { ids: Array.from(page, ([id]) => id) };
  }
}
