package guest

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
)

// monitor is QEMU's control channel, which speaks QMP. It is safe for concurrent use.
type monitor struct {
	mu     sync.Mutex
	socket *os.File
	in     *json.Decoder // nil until the first command
}

// execute sends one command, and returns the status in its answer, if any.
func (m *monitor) execute(command string, arguments map[string]any) (status string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.in == nil {
		m.in = json.NewDecoder(m.socket)
		if _, err := m.exchange("qmp_capabilities", nil); err != nil {
			return "", err
		}
	}
	return m.exchange(command, arguments)
}

func (m *monitor) exchange(command string, arguments map[string]any) (status string, err error) {
	err = json.NewEncoder(m.socket).Encode(struct {
		Execute   string         `json:"execute"`
		Arguments map[string]any `json:"arguments,omitempty"`
	}{command, arguments})
	// The greeting and events are neither a return nor an error.
	for err == nil {
		var answer struct {
			Return *struct{ Status string }
			Error  *struct{ Desc string }
		}
		switch err = m.in.Decode(&answer); {
		case answer.Error != nil:
			err = errors.New(answer.Error.Desc)
		case answer.Return != nil:
			return answer.Return.Status, nil
		}
	}
	return "", fmt.Errorf("QEMU's monitor, %s: %w", command, err)
}
