/** A call that had no effect. Any other error is a 500, whose effect is not known. */
export class Refusal extends Error {
  constructor(status, code, message, path) {
    super(message);
    Object.assign(this, { status, code, path });
  }
}

export const unknownCall = () =>
  new Refusal(400, "unknown_call", "there is no such call; deploy the Worker of this version of Sandyard");

export async function answer(work) {
  try {
    return await work();
  } catch (error) {
    const { status, code, path } = error instanceof Refusal ? error : { status: 500, code: "internal" };
    return Response.json({ code, message: String(error?.message ?? error), path }, { status });
  }
}
