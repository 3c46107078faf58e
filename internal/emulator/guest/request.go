package guest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"

	"github.com/verbena-rdma/verbena/internal/emulator/card"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

// request is what a process in the guest asks of the host. One field is set.
type request struct {
	Build *Program  `json:",omitempty"`
	Card  cardOrder `json:",omitempty"`
}

type answer struct {
	Error  string              `json:",omitempty"`
	Counts []connectx.QPCounts `json:",omitempty"`
	Report card.Report         `json:",omitzero"`
}

// ask waits for the host's answer.
func ask(ctx context.Context, r request) (a answer, err error) {
	if !Inside() {
		return a, errOutside
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", protocol.Requests)
	if err != nil {
		return a, err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err = json.NewEncoder(conn).Encode(r); err == nil {
		err = json.NewDecoder(conn).Decode(&a)
	}
	if a.Error != "" {
		err = errors.New(a.Error)
	}
	return a, cmp.Or(ctx.Err(), err)
}

// answer is the host's side of ask.
func (p *process) answer(ctx context.Context, data []byte, shared string) json.RawMessage {
	var r request
	var a answer
	err := json.Unmarshal(data, &r)
	switch {
	case err != nil:
	case r.Build != nil:
		_, err = r.Build.Compile(ctx, shared)
	case p.card != nil:
		a, err = p.card.obey(r.Card)
	default:
		err = errors.New("this guest has no software card")
	}
	if err != nil {
		a.Error = err.Error()
	}
	encoded, _ := json.Marshal(a) // it has only strings and numbers
	return encoded
}
