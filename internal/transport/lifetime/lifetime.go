// Package lifetime lets a transport tell a handler's wrapper why a context may end.
// A reply cache keeps a call running past its connection, but not past its server.
package lifetime

import "context"

// Of holds the contexts that end when the transport loses a call's caller, and
// when its server closes.
type Of struct{ Call, Server context.Context }

type key struct{}

// With returns the context for a handler.
func With(call, server context.Context) context.Context {
	return context.WithValue(call, key{}, Of{call, server})
}

// From returns what [With] was given. For another context, that is the context
// itself and a server that never closes.
func From(ctx context.Context) Of {
	if of, ok := ctx.Value(key{}).(Of); ok {
		return of
	}
	return Of{ctx, context.Background()}
}
