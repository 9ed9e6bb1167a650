// Requests to Python. A lane is one kind of request. It runs one at a time, and keeps only the newest of those
// that wait, so dragging builds no queue.

const CANCEL_AFTER_MS = 500; // a newer request cancels work that has longer than this to go
const TIMEOUT_MS = 4000; // Python acknowledges every request at once

export class Link {
  onProblem = () => {}; // with a sentence, or null once Python answers again
  onChange = () => {}; // the scan that is shown is no longer as Python described it
  #post;
  #problem;
  #lanes = new Map();
  #timeout = null;
  #lastId = 0;

  constructor(post, problem) {
    this.#post = post;
    this.#problem = problem;
  }

  // `listener` has progress(share), which gets null when the lane is idle, reply(message, data, request)
  // and fail(text).
  lane(name, listener) {
    const lane = new Lane(listener, (request) => {
      this.#timeout ??= setTimeout(() => this.onProblem(this.#problem), TIMEOUT_MS);
      this.#post({ ...request, lane: name, id: ++this.#lastId });
      return this.#lastId;
    });
    this.#lanes.set(name, lane);
    return lane;
  }

  receive(message, data) {
    if (message.changed) return this.onChange();
    clearTimeout(this.#timeout);
    this.#timeout = null;
    this.onProblem(null);
    this.#lanes.get(message.lane).receive(message, data);
  }

  drop() {
    for (const lane of this.#lanes.values()) lane.forget();
    this.onProblem(this.#problem);
  }
}

class Lane {
  #listener;
  #send;
  #running = null;
  #waiting = null;

  constructor(listener, send) {
    this.#listener = listener;
    this.#send = send;
  }

  ask(request) {
    this.#waiting = request;
    if (!this.#running || this.#isSlow()) this.#sendWaiting();
  }

  forget() {
    this.#running = this.#waiting = null;
    this.#listener.progress?.(null);
  }

  receive(message, data) {
    const running = this.#running;
    if (message.id !== running?.id) return;
    if ("progress" in message) {
      Object.assign(running, { share: message.progress, isAcknowledged: true });
      this.#listener.progress?.(message.progress);
      if (this.#waiting && this.#isSlow()) this.#sendWaiting();
      return;
    }
    // Python starts on the next while this one is drawn.
    if (this.#waiting) this.#sendWaiting();
    else this.forget();
    if ("error" in message) this.#listener.fail(message.error);
    else this.#listener.reply(message, data, running.request);
  }

  #isSlow() {
    const { sentAt, share, isAcknowledged } = this.#running;
    const spent = performance.now() - sentAt;
    const remaining = share ? (spent * (1 - share)) / share : spent;
    return isAcknowledged && remaining > CANCEL_AFTER_MS;
  }

  #sendWaiting() {
    const request = this.#waiting;
    this.#waiting = null;
    this.#running = { request, sentAt: performance.now(), share: 0, id: this.#send(request) };
    this.#listener.progress?.(0);
  }
}
