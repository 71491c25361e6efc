// The interpreter of @huggingface/jinja 0.5, with a limit on its work, and mended where it differs from Python's Jinja.
import { Environment, Interpreter } from "@huggingface/jinja";
import { STRING_METHODS, TEXT_FILTERS, areEqual, printed, wrapped } from "./python.js";

// A step is a node of the syntax tree, or so many characters or items of the value that it has.
const MOST_STEPS = 5_000_000;
const CHARACTERS_A_STEP = 64;
const ITEMS_A_STEP = 8;
const LONGEST = 1 << 23; // of a string or a list
const SILENT = ["Set", "Macro", "Comment"];
const OF_LISTS = ["length", "list", "items", "join", "map", "selectattr", "rejectattr"];

// Nodes of our own. The first has a value already, and the second is what a loop runs over.
const known = (value) => ({ type: "Known", value });
const itemsOf = (operand) => ({ type: "Items", operand });
const isUndefined = ({ type }) => type === "UndefinedValue";
const isText = ({ type }) => type === "StringValue";

export class Mended extends Interpreter {
  #steps = 0;

  evaluate(node, scope) {
    if (node?.type === "Known") return node.value;
    const result =
      node?.type === "Items" ? this.#items(this.evaluate(node.operand, scope)) : super.evaluate(node, scope);
    this.#charge(result?.value);
    return result ?? wrapped(undefined); // such as the first of an empty list
  }

  // A loop's body has an `output` of the loop's, since the library drops what was written before a break or a continue.
  // It also has a fresh scope each time, or what one round sets would last into the next.
  renderBlock(statements, scope) {
    const output = { text: "" };
    this.#write(statements, statements.output ? new Environment(scope) : scope, statements.output ?? output);
    return output.text;
  }

  renderFor(node, scope) {
    const [given, output] = [node.iterable, { text: "" }];
    const iterable = given.type === "SelectExpression" ? { ...given, lhs: itemsOf(given.lhs) } : itemsOf(given);
    const otherwise = super.renderFor({ ...node, iterable, body: Object.assign([...node.body], { output }) }, scope);
    return output.text + otherwise;
  }

  evaluateBinaryExpression(node, scope) {
    const operator = node.operator.value;
    if (operator === "and" || operator === "or") return super.evaluateBinaryExpression(node, scope);
    const [left, right] = [this.evaluate(node.left, scope), this.evaluate(node.right, scope)];
    const equals = (other) => areEqual(this.#chargeWithin(left), other);
    if (operator === "==" || operator === "!=") return wrapped(equals(right) === (operator === "=="));
    if (operator.endsWith("in") && Array.isArray(right.value)) {
      return wrapped(right.value.some(equals) === (operator === "in"));
    }
    if (operator === "~") return wrapped(printed(left) + printed(right));
    if (operator === "+" && isText(left) !== isText(right)) throw new Error(`it adds ${left.type} and ${right.type}`);
    if (operator === "*" && isText(left) && right.type === "IntegerValue") {
      return wrapped(left.value.repeat(Math.max(0, right.value)));
    }
    return super.evaluateBinaryExpression({ ...node, left: known(left), right: known(right) }, scope);
  }

  evaluateTestExpression(node, scope) {
    if (node.test.value !== "iterable") return super.evaluateTestExpression(node, scope);
    const { type } = this.evaluate(node.operand, scope);
    return wrapped(/^(String|Array|Tuple|Object|Undefined)Value$/.test(type) !== node.negate);
  }

  evaluateCallExpression(node, scope) {
    const { type, computed, property, object } = node.callee;
    if (type !== "MemberExpression" || computed || !Object.hasOwn(STRING_METHODS, property.value)) {
      return super.evaluateCallExpression(node, scope);
    }
    const text = this.evaluate(object, scope);
    if (!isText(text)) throw new Error(`it calls ${property.value} of ${text.type}`);
    return this.#call(STRING_METHODS[property.value], text.value, node.args, scope);
  }

  applyFilter(given, filter, scope) {
    const name = (filter.callee ?? filter).value;
    if (Object.hasOwn(TEXT_FILTERS, name)) return this.#call(TEXT_FILTERS[name], printed(given), filter.args, scope);
    if (name === "length" && isText(given)) return wrapped([...given.value].length);
    let operand = isUndefined(given) && OF_LISTS.includes(name) ? wrapped(name === "items" ? {} : []) : given;
    if (name === "tojson" || name === "join") this.#chargeWithin(operand);
    if (name === "join" && Array.isArray(operand.value)) operand = wrapped(operand.value.map(printed));
    return super.applyFilter(operand, filter, scope);
  }

  #write(statements, scope, output) {
    this.#charge();
    for (const node of statements) {
      if (node.type === "If") {
        this.#write(this.evaluate(node.test, scope).__bool__().value ? node.body : node.alternate, scope, output);
      } else {
        const value = this.evaluate(node, scope);
        if (!SILENT.includes(node.type)) output.text += printed(value);
      }
    }
  }

  #call(method, text, nodes = [], scope) {
    const [values, named] = this.evaluateArguments(nodes, scope);
    if (named.size) throw new Error(`it gives the argument ${[...named.keys()][0]} by its name`);
    return wrapped(method(text, ...values.map(({ value }) => value)));
  }

  #items(value) {
    return isUndefined(value) || isText(value) ? wrapped([...(value.value ?? "")]) : value;
  }

  #charge(value) {
    const length = typeof value === "string" || Array.isArray(value) ? value.length : 0;
    if (length > LONGEST) throw new Error(`it makes a string or a list that is longer than ${LONGEST}`);
    this.#steps += 1 + length / (typeof value === "string" ? CHARACTERS_A_STEP : ITEMS_A_STEP);
    if (this.#steps > MOST_STEPS) throw new Error(`it needs over ${MOST_STEPS} steps`);
  }

  // Before work on all that a value holds, which can be far more than it took to make.
  #chargeWithin(given) {
    this.#charge(given.value);
    if (typeof given.value === "object") given.value?.forEach((each) => this.#chargeWithin(each));
    return given;
  }
}
