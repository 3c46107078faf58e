package oncrpc

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// Mux is a [Handler] that passes each call to the handler of its program and
// version, and refuses the others as RFC 5531 asks. The zero value is empty and
// ready. It is safe for concurrent use.
type Mux struct {
	mu       sync.RWMutex
	programs map[uint32]map[uint32]Handler
}

// Handle sets the handler of one version of a program. Like [net/http.Handle],
// it panics if handler is nil or that version has one already.
func (m *Mux) Handle(program, version uint32, handler Handler) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if handler == nil || m.programs[program][version] != nil {
		panic(fmt.Sprintf("oncrpc: a nil or second handler for program %d, version %d", program, version))
	}
	if m.programs == nil {
		m.programs = map[uint32]map[uint32]Handler{}
	}
	if m.programs[program] == nil {
		m.programs[program] = map[uint32]Handler{}
	}
	m.programs[program][version] = handler
}

// ServeRPC implements [Handler].
func (m *Mux) ServeRPC(ctx context.Context, request *Request, reply *Reply) error {
	handler, err := m.find(request.Program, request.Version)
	if err != nil {
		return err
	}
	return handler.ServeRPC(ctx, request, reply)
}

func (m *Mux) find(program, version uint32) (Handler, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	versions := m.programs[program]
	if handler := versions[version]; handler != nil {
		return handler, nil
	}
	if len(versions) == 0 {
		return nil, ErrProgramUnavailable
	}
	offered := slices.Sorted(maps.Keys(versions))
	return nil, &VersionError{Low: offered[0], High: offered[len(offered)-1]}
}
