// Shows the OpenAPI description, and sends its trials to wherever this page came from, a proxy's path included.

import { byId } from "./elements.js";
import { address, ask } from "./feed.js";

try {
  const spec = { ...(await ask("openapi.json", { patienceMs: 30000 })), servers: [{ url: address(".").href }] };
  SwaggerUIBundle({ spec, dom_id: "#swagger-ui", deepLinking: true, validatorUrl: null });
} catch (error) {
  byId("swagger-ui").textContent = `${error.message} Reload this page to try again.`;
}
