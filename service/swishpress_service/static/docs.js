// Configures Swagger UI so that selecting a model and a dataset and pressing Execute submits a default job.
const response = await fetch("openapi.json");
const spec = await response.json();
// Swagger UI sends requests to the host's root by default, which omits a proxy's path prefix.
spec.servers = [{ url: response.url.replace(/\/openapi\.json$/, "") }];
const REQUIRED_FILES = { "/compress": ["model", "dataset"], "/verify": ["original", "candidate", "dataset"] };

for (const [path, requiredFiles] of Object.entries(REQUIRED_FILES)) {
  const form = spec.paths[path].post.requestBody.content["multipart/form-data"];
  const formSchema = spec.components.schemas[form.schema.$ref.split("/").at(-1)];
  // Without `explode`, Swagger UI joins a list's items with commas, and the service reads them as one name.
  const listFields = Object.entries(formSchema.properties).filter(([, field]) => field.type === "array");
  form.encoding = Object.fromEntries(listFields.map(([name]) => [name, { explode: true }]));
  // openapi.json cannot mark these as required, because a URI can replace each file.
  formSchema.required = requiredFiles;
  // Without an example, Swagger UI fills each field with a placeholder such as "string" and submits it.
  for (const field of Object.values(formSchema.properties)) field.example = field.default ?? "";
  // Swagger UI renders an object field as a separate editor, but the service expects `limits` as a JSON string.
  const { description } = formSchema.properties.limits;
  formSchema.properties.limits = { type: "string", description, example: "{}" };
}

// Reopening an operation renders its last response again, which must not scroll the page.
const displayedResponses = new WeakSet();

// Execute is sticky, so the response to it may be several screens below.
const wrapLiveResponse = (LiveResponse, { React }) => (props) => {
  const scrollToResponse = (element) => {
    if (!element || displayedResponses.has(props.response)) return;
    displayedResponses.add(props.response);
    element.querySelector(".live-responses-table").scrollIntoView();
  };
  return React.createElement("div", { ref: scrollToResponse }, React.createElement(LiveResponse, props));
};

const createFormPlugin = () => ({
  wrapComponents: { liveResponse: wrapLiveResponse },
  // Hide the "Send empty value" checkboxes: the service treats an empty field as its default.
  components: { ParameterIncludeEmpty: () => null },
  // Disable client-side validation of required fields: the service validates the files, and also accepts URIs.
  statePlugins: { oas3: { wrapSelectors: { validateShallowRequired: () => () => [] } } },
});

SwaggerUIBundle({
  spec,
  dom_id: "#docs",
  plugins: [createFormPlugin],
  tryItOutEnabled: true,
  deepLinking: true,
  // By default, Swagger UI sends the API's URL to an online validator.
  validatorUrl: null,
});
