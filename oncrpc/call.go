package oncrpc

import (
	"fmt"
	"slices"
)

// DefaultMaxResults stands for a [Call.MaxResults] of zero.
const DefaultMaxResults = 512

// Call is one remote procedure call. From its start to its end, the call and
// the buffers that it names belong to the [Client]. An ended call can be made
// again, and then allocates nothing.
type Call struct {
	Program, Version, Procedure uint32
	Credential                  Auth

	// Args holds the arguments.
	Args Encoder
	// Buffers take the bulk items of the results, in order. Each must be as
	// long as the largest item that may come. [Decoder.Bulk] returns the part
	// that was filled; the rest may have changed too.
	Buffers [][]byte
	// MaxResults is the largest size of the results, without the data that
	// goes to Buffers. RDMA must know it before the call is sent, and a larger
	// reply may fail the call. Zero means [DefaultMaxResults].
	MaxResults int
	// Idempotent says that running the call twice does no harm, so that it may
	// be sent again after a lost connection. Any other call then fails with
	// [ErrOutcomeUnknown].
	Idempotent bool
	// Tag is the caller's own, to tell the calls of a [Pipeline] apart.
	Tag any

	// Results reads the results of a call that succeeded. They are valid until
	// the call is made again.
	Results Decoder
	// Err is the outcome.
	Err error
	// Resent says that the call was sent more than once. A refusal then speaks only
	// for the last copy: an earlier one may have run, or may still be running.
	Resent bool

	results []byte
	placed  []int
}

// Check reports a call that no transport can send. It is for transports.
func (c *Call) Check() error {
	switch {
	case !c.Args.aligned():
		return fmt.Errorf("%w: the bytes written to Args are not whole 4-byte words", ErrBadXDR)
	case len(c.Credential.Body) > maxAuthBody:
		return fmt.Errorf("%w: the credential has %d bytes, and %d is the most", ErrTooLarge, len(c.Credential.Body), maxAuthBody)
	case c.MaxResults < 0:
		return fmt.Errorf("MaxResults is %d, and cannot be negative", c.MaxResults)
	}
	return nil
}

// HeaderLen returns the size of the RPC header. It is for transports.
func (c *Call) HeaderLen() int { return plainCallHeader - 2*unit + c.Credential.size() }

// MaxReplyLen returns the size of the largest reply message, without the data
// that goes to Buffers. It is for transports.
func (c *Call) MaxReplyLen() int {
	const header = plainReplyHeader + maxAuthBody
	if c.MaxResults == 0 {
		return header + DefaultMaxResults
	}
	// The cap keeps the sum from overflowing; every transport refuses far less.
	return header + min(c.MaxResults, 1<<30)
}

// AppendHeader appends the RPC header, which Args follows. It is for transports.
func (c *Call) AppendHeader(dst []byte, xid uint32) []byte {
	if cap(dst)-len(dst) < plainCallHeader {
		return c.AppendHeader(slices.Grow(dst, plainCallHeader), xid)
	}
	dst = dst[:len(dst)+plainCallHeader]
	b := (*[plainCallHeader]byte)(dst[len(dst)-plainCallHeader:])
	putWords(b[:], xid, directionCall)
	putWords(b[2*unit:], rpcVersion, c.Program)
	putWords(b[4*unit:], c.Version, c.Procedure)
	if c.Credential.Flavor == FlavorNone && len(c.Credential.Body) == 0 {
		putWords(b[6*unit:], uint32(FlavorNone), 0)
		putWords(b[8*unit:], uint32(FlavorNone), 0)
		return dst
	}
	return appendWords(c.Credential.appendTo(dst[:len(dst)-4*unit]), uint32(FlavorNone), 0)
}

// SetReply sets Results and Err from a copy of a reply message. placed gives
// the bytes that the server wrote directly into each of Buffers, if any. It is
// for transports.
func (c *Call) SetReply(message []byte, placed []int) {
	results, err := message[min(plainReplyHeader, len(message)):], error(nil)
	if !isPlainSuccess(message) {
		results, err = parseReply(message)
	}
	if err != nil {
		c.SetError(err)
		return
	}
	c.results = c.results[:0]
	if len(results) > 0 {
		c.results = append(c.results, results...)
	}
	c.Results.rest, c.Results.err, c.Err = c.results, nil, nil
	if len(c.Buffers) > 0 || c.Results.buffers != nil {
		c.placed = append(c.placed[:0], placed...)
		c.Results.buffers, c.Results.placed = c.Buffers, c.placed
	}
}

// SetError ends the call with no results. It is for transports.
func (c *Call) SetError(err error) {
	c.Results, c.Err = Decoder{}, err
}

// isPlainSuccess knows nearly every reply: a success with AUTH_NONE is four zero words.
func isPlainSuccess(message []byte) bool {
	return len(message) >= plainReplyHeader && [4 * unit]byte(message[2*unit:]) == [4 * unit]byte{}
}

func parseReply(message []byte) (results []byte, err error) {
	d := Decoder{rest: message}
	d.take(2 * unit)
	switch status := d.Uint32(); status {
	case replyAccepted:
		new(Auth).decode(&d)
		err = parseAccepted(&d)
	case replyDenied:
		err = parseDenied(&d)
	default:
		d.fail("reply_stat %d", status)
	}
	if d.err != nil {
		return nil, fmt.Errorf("the server's reply is %w; %w", d.err, ErrOutcomeUnknown)
	}
	return d.rest, err
}

func parseAccepted(d *Decoder) error {
	switch status := d.Uint32(); status {
	case acceptSuccess:
	case acceptProgramUnavailable:
		return ErrProgramUnavailable
	case acceptProgramMismatch:
		return &VersionError{Low: d.Uint32(), High: d.Uint32()}
	case acceptProcedureUnavailable:
		return ErrProcedureUnavailable
	case acceptGarbageArgs:
		return ErrGarbageArgs
	case acceptSystemError:
		return ErrSystem
	default:
		d.fail("accept_stat %d", status)
	}
	return nil
}

func parseDenied(d *Decoder) error {
	switch status := d.Uint32(); status {
	case deniedRPCMismatch:
		return fmt.Errorf("%w: the server has %d to %d", ErrRPCVersion, d.Uint32(), d.Uint32())
	case deniedAuthError:
		return AuthError(d.Uint32())
	default:
		d.fail("reject_stat %d", status)
		return nil
	}
}
